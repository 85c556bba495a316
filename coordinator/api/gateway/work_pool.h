#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace gorgon {

// Slow work has threads of its own, so that quick work never waits behind it.
enum class Lane { Quick, Slow };

// For work on so many bytes.
Lane lane_for(size_t bytes);

// Parses, renders, tokenizes and serializes, off the threads that serve sockets. Thread-safe.
class WorkPool {
 public:
  using Job = std::function<void()>;

  WorkPool();
  ~WorkPool() { stop(); }

  // The job must not throw. After stop(), it runs at once on the caller's thread.
  void post(Lane lane, Job job);

  // Returns once the jobs posted so far have run.
  void stop();

 private:
  struct Queue {
    std::deque<Job> jobs;
    std::condition_variable changed;
  };

  Queue& queue_of(Lane lane) { return lane == Lane::Quick ? quick_ : slow_; }
  Job next_job(Queue& queue);
  void work(Lane lane);

  std::mutex mutex_;
  Queue quick_;
  Queue slow_;
  bool stopped_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace gorgon
