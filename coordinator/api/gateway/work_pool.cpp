#include "coordinator/api/gateway/work_pool.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>

namespace gorgon {
namespace {

constexpr size_t kMostQuickBytes = size_t{64} << 10U;
// However few the cores, since a small body can still have a grammar that is slow to compile.
constexpr int kQuickThreads = 8;
constexpr std::chrono::milliseconds kLongJob{100};

}  // namespace

Lane lane_for(size_t bytes) { return bytes <= kMostQuickBytes ? Lane::Quick : Lane::Slow; }

WorkPool::WorkPool() {
  for (int count = 0; count < kQuickThreads; ++count) {
    threads_.emplace_back([this] { work(Lane::Quick); });
  }
  for (unsigned count = std::clamp(std::thread::hardware_concurrency() / 4, 1U, 4U); count > 0; --count) {
    threads_.emplace_back([this] { work(Lane::Slow); });
  }
}

void WorkPool::post(Lane lane, Job job) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return job();
  }
  queue_of(lane).jobs.push_back(std::move(job));
  queue_of(lane).changed.notify_one();
}

void WorkPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  quick_.changed.notify_all();
  slow_.changed.notify_all();
  threads_.clear();
}

WorkPool::Job WorkPool::next_job(Queue& queue) {
  std::unique_lock lock(mutex_);
  queue.changed.wait(lock, [&] { return stopped_ || !queue.jobs.empty(); });
  if (queue.jobs.empty()) return nullptr;
  Job job = std::move(queue.jobs.front());
  queue.jobs.pop_front();
  return job;
}

void WorkPool::work(Lane lane) {
  while (Job job = next_job(queue_of(lane))) {
    const auto start = std::chrono::steady_clock::now();
    job();
    job = nullptr;
    // Or each thread's heap would keep the most that it has ever held, beside the budget.
    if (lane == Lane::Slow && std::chrono::steady_clock::now() - start > kLongJob) malloc_trim(0);
  }
}

}  // namespace gorgon
