#pragma once

#include <sys/socket.h>

#include <list>
#include <memory>
#include <mutex>

namespace gorgon {

// The sockets that the server is waiting to hear from, which give way when descriptors run short.
// Thread-safe.
class IdleConnections {
 public:
  // It must be dropped before its socket is closed.
  using Ticket = std::shared_ptr<void>;

  Ticket add(int socket) {
    const std::lock_guard lock(mutex_);
    const auto place = waiting_.insert(waiting_.end(), {socket});
    return {nullptr, [this, place](void* /*none*/) {
              const std::lock_guard removal(mutex_);
              (place->ended ? ended_ : waiting_).erase(place);
            }};
  }

  // Its owner then reads the connection's end. False if none is idle.
  bool end_oldest() {
    const std::lock_guard lock(mutex_);
    if (waiting_.empty()) return false;
    shutdown(waiting_.front().socket, SHUT_RDWR);
    waiting_.front().ended = true;
    ended_.splice(ended_.end(), waiting_, waiting_.begin());
    return true;
  }

 private:
  struct Entry {
    int socket = -1;
    bool ended = false;
  };

  std::mutex mutex_;
  std::list<Entry> waiting_;
  std::list<Entry> ended_;
};

}  // namespace gorgon
