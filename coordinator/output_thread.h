#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "coordinator/mailbox.h"
#include "coordinator/reply.h"
#include "coordinator/scheduler/scheduler.h"

namespace gorgon {

// Turns the scheduler's events into calls of handlers, off the thread that drives the steps.
// If it falls behind, a request's pending updates are merged into one.
class OutputThread {
 public:
  using Clock = std::chrono::steady_clock;

  // Called on the output thread.
  struct Listener {
    std::function<void(RequestId, int)> choice_stopped;  // By a stop string.
    std::function<void(RequestId)> request_ended;        // Just before its last update.
  };

  OutputThread(const Tokenizer* tokenizer, Listener listener);
  ~OutputThread();

  void open(RequestId id, std::shared_ptr<const PreparedRequest> prepared, UpdateHandler handler,
            Clock::time_point arrival);
  void deliver(SchedulerEvents events);
  void abort(RequestId id, const RequestError& error);
  void abort_all(const RequestError& error);

  // Waits until all that was asked before has reached the handlers. From a handler, it returns at once.
  void flush();

  RequestStats stats() const;

 private:
  struct Stream {
    Reply reply;
    UpdateHandler handler;
    int choice_count = 1;
    Clock::time_point arrival;
    std::optional<Clock::time_point> first_token;
    Clock::time_point last_token;
    std::optional<Update> pending;

    bool has_ended() const { return pending && pending->last; }
  };

  void loop();
  Stream* find_open(RequestId id);
  void handle(SchedulerEvents& events, Clock::time_point time);
  void hold(RequestId id, Stream& stream, Update update, Clock::time_point time);
  void count(Stream& stream, const Update& update, Clock::time_point time);
  void call_handlers();

  const Tokenizer* tokenizer_;
  Listener listener_;
  Mailbox<std::function<void()>> tasks_;

  // The thread's own.
  std::unordered_map<RequestId, Stream> streams_;
  std::vector<RequestId> due_;
  RequestStats counted_;
  bool quit_ = false;

  mutable std::mutex mutex_;
  RequestStats published_;

  std::thread thread_;  // Last, since it uses all of the above.
};

}  // namespace gorgon
