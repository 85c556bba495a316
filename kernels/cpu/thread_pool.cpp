#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>

namespace gorgon::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Most gaps between the operators of a step are shorter than the first, and nearly all than the second.
constexpr std::chrono::microseconds kSpinTime{20};
constexpr std::chrono::microseconds kYieldTime{300};

}  // namespace

template <class Condition>
void ThreadPool::Gate::wait(Condition holds) {
  const auto start = Clock::now();
  while (!holds()) {
    const auto waited = Clock::now() - start;
    if (waited < kSpinTime) {
      hwy::Pause();
    } else if (waited < kYieldTime) {
      std::this_thread::yield();
    } else {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      changed_.wait(lock, holds);
      --sleepers_;
      return;
    }
  }
}

void ThreadPool::Gate::wake() {
  if (sleepers_ == 0) return;
  // A sleeper holds the lock from its last look at the condition until it sleeps.
  { const std::lock_guard lock(mutex_); }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  for (int helper = 1; helper < threads; ++helper) {
    helpers_.emplace_back([this] {
      while (!stopping_) {
        work_.wait([this] { return unclaimed_ > 0 || stopping_; });
        take_tasks();
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  work_.wake();
}

void ThreadPool::run(const Loop& loop) {
  if (loop.tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < loop.tasks; ++task) loop.call(loop.context, task);
    return;
  }
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  work_.wake();
  take_tasks();
  done_.wait([this] { return unfinished_ == 0; });
}

void ThreadPool::take_tasks() {
  int finished = 0;
  for (int left = unclaimed_; left > 0;) {
    if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    loop_.call(loop_.context, loop_.tasks - left);
    ++finished;
    left = unclaimed_;
  }
  if (finished > 0 && (unfinished_ -= finished) == 0) done_.wake();
}

}  // namespace gorgon::cpu
