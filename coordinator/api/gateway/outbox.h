#pragma once

#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "coordinator/api/gateway/call_record.h"
#include "coordinator/service.h"

namespace gorgon {

// When a request's output is ready to be read: as it comes, or at its end, as one update.
enum class Pace : bool { Whole, Streamed };

// The requests of one client call, and the output that the client has yet to read. The service never
// waits for the client: a request's unread updates are merged, and too many of them close the outbox.
// Requests and their output are charged to the call's account.
// Thread-safe. It must be owned by a shared_ptr; destroying it cancels what is still open.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  struct Letter {
    size_t tag = 0;
    Update update;
    std::shared_ptr<Charge> charge;  // For the update.
  };

  // Gets nothing at the end: once the outbox is closed, or is sealed and all has been read.
  // It runs on any thread, possibly inside next(), and must not block.
  using Reader = std::function<void(std::optional<Letter>)>;

  Outbox(Service& service, std::shared_ptr<CallRecord> call) : service_(service), call_(std::move(call)) {}
  explicit Outbox(Service& service);  // Without a budget.
  ~Outbox();

  // For a stream, once its reader could keep up.
  void limit_unread(size_t bytes);

  // The tag must be new to this outbox. Throws RequestError, and then no letter comes.
  void submit(size_t tag, Request request, Pace pace);

  // Queues the last update of a request that was never submitted.
  void post_error(size_t tag, const RequestError& error);

  // No more requests will come.
  void seal();

  // Cancels the open requests and drops the unread output. Only the first reason is kept.
  void close(const RequestError& reason);
  std::optional<RequestError> close_reason() const;
  std::stop_token closed() const { return closing_.get_token(); }

  // Calls the reader exactly once. Only one may wait at a time.
  void next(Reader reader);

 private:
  struct Entry {
    Pace pace = Pace::Whole;
    std::optional<RequestId> id;  // Once submit() has returned, and until the request ends.
    std::optional<Update> unread;
    std::shared_ptr<Charge> request_charge;
    std::shared_ptr<Charge> unread_charge;
    bool ready = false;
  };

  void receive(size_t tag, Update update);
  void store(Entry& entry, size_t tag, Update update);
  // Hands the next letter, or the end, to a waiting reader. Releases the lock.
  void dispatch(std::unique_lock<std::mutex> lock);

  Service& service_;
  const std::shared_ptr<CallRecord> call_;
  std::stop_source closing_;
  mutable std::mutex mutex_;
  size_t max_unread_bytes_ = std::numeric_limits<size_t>::max();
  std::unordered_map<size_t, Entry> entries_;
  std::deque<size_t> ready_tags_;
  size_t ready_bytes_ = 0;
  Reader reader_;
  bool sealed_ = false;
  std::optional<RequestError> close_reason_;
};

}  // namespace gorgon
