#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/link.h"

namespace gorgon {

// The exit code that an error stands for: 2 if the user's input is at fault, else 1.
int exit_code_of(const std::exception& error);

// Sees to it that a job never hangs. Its thread exchanges heartbeats between rank 0 and the others, and
// times the work that it is told of. The first failure on any rank is logged once, and a few seconds
// later every rank has exited, whatever its other threads are stuck in. Thread-safe.
class Watchdog {
 public:
  // The job fails if this object lives `extra_seconds` longer than the timeout. One at a time.
  class Deadline {
   public:
    Deadline(Watchdog& watchdog, const char* work, double extra_seconds = 0);
    Deadline(const Deadline&) = delete;
    Deadline& operator=(const Deadline&) = delete;
    ~Deadline();

   private:
    Watchdog* watchdog_;
  };

  explicit Watchdog(Link& link);
  ~Watchdog();

  // How long a rank may be silent, or work may take. 0, as at first: for ever.
  void set_timeout(double seconds);

  // Called with the cause, on any thread, when the job fails. Once this returns, the former handler is
  // no longer running.
  void on_failure(std::function<void(const std::string&)> handler);

  // For downloads and loads, which nothing polls: until stay_on_signal(), a stop signal to any rank ends all
  // ranks at once with this exit code. Only rank 0's calls count. It runs `last_words` on another thread.
  void leave_on_signal(int exit_code, std::function<void()> last_words);
  void stay_on_signal();

  // A rank that has missed several heartbeats, as one that has died has by the time the launcher reacts.
  std::optional<int> silent_rank();

  void fail(const std::exception& error);
  bool failed() const { return exit_code_ != 0; }

  // After a failure: exits as soon as that cannot cost rank 0 its last words.
  [[noreturn]] void exit() const;

  // The orderly end, on every rank. It exits with this code if MPI does not let go.
  void finish(int exit_code);

 private:
  enum class Origin { Here, Peer, SilentLeader };
  struct Work {
    const char* name;
    double extra_seconds;
    double started;
  };

  void watch();
  void stop();
  void exchange_notes();
  void tell_peers(const Note& note);
  void heed_stop_signal();
  [[noreturn]] void leave(int exit_code);
  std::optional<std::string> overdue();
  void fail(const std::string& cause, int exit_code, Origin origin);

  Link* link_;
  std::vector<int> peers_;
  std::atomic<int> exit_code_{0};
  std::atomic<bool> reported_{false};

  std::mutex mutex_;  // Guards this group.
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  double timeout_ = 0;
  double now_ = 0;  // In seconds. It stands still while the whole job is suspended.
  std::optional<Work> work_;
  std::vector<double> last_heard_;  // By rank.

  std::mutex handler_mutex_;
  std::function<void(const std::string&)> handler_;

  std::mutex leaving_mutex_;
  int leaving_code_ = 0;
  std::function<void()> last_words_;  // Set while a signal ends the job at once.

  std::thread thread_;
};

}  // namespace gorgon
