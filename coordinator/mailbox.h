#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

namespace gorgon {

// Messages from any thread to one thread, in order.
template <class Message>
class Mailbox {
 public:
  void post(Message message) {
    {
      const std::scoped_lock lock(mutex_);
      messages_.push_back(std::move(message));
    }
    arrived_.notify_one();
  }

  std::vector<Message> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(messages_, {});
  }

  // Sleeps until there is at least one.
  std::vector<Message> wait() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [&] { return !messages_.empty(); });
    return std::exchange(messages_, {});
  }

  // The same, but it returns none once its patience is over.
  std::vector<Message> wait_for(std::chrono::nanoseconds patience) {
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, patience, [&] { return !messages_.empty(); });
    return std::exchange(messages_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Message> messages_;
};

}  // namespace gorgon
