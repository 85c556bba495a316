#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace gorgon::cpu {

// Runs loops on the calling thread and `threads - 1` others. Tasks go to whoever asks first, so a
// thread that the system has put aside delays nothing but a task that it has already begun.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls body(0) to body(tasks - 1), in any order, and waits for them. `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run({tasks, &body, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); }});
  }

 private:
  static constexpr size_t kCacheLine = 64;

  struct Loop {
    int tasks = 0;
    const void* context = nullptr;
    void (*call)(const void* context, int task) = nullptr;
  };

  // Where threads wait for a condition on atomics: spinning at first, then asleep.
  class Gate {
   public:
    template <class Condition>
    void wait(Condition holds);
    void wake();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run(const Loop& loop);
  void take_tasks();

  alignas(kCacheLine) std::atomic<int> unclaimed_ = 0;
  Loop loop_;  // Constant while a task is unfinished.
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
  alignas(kCacheLine) Gate work_;
  Gate done_;
  std::vector<std::jthread> helpers_;
};

}  // namespace gorgon::cpu
