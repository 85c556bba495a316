#include "coordinator/text/work_limit.h"

#include <fmt/core.h>

#include <ctime>

namespace gorgon {
namespace {

constexpr int kTicksPerCheck = 1 << 15;

thread_local WorkLimit* current_limit = nullptr;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

WorkLimit::WorkLimit(double seconds, const std::atomic<bool>* abandoned)
    : seconds_(seconds), abandoned_(abandoned) {
  current_limit = this;
  ticks_left_ = kTicksPerCheck;
}

WorkLimit::~WorkLimit() { current_limit = nullptr; }

void WorkLimit::check() {
  ticks_left_ = kTicksPerCheck;
  WorkLimit* limit = current_limit;
  if (limit == nullptr || std::uncaught_exceptions() > 0) return;
  if (limit->abandoned_ != nullptr && *limit->abandoned_) throw Exceeded("it was abandoned");
  const double now = thread_seconds();
  if (limit->deadline_ == 0) limit->deadline_ = now + limit->seconds_;
  if (now > limit->deadline_) throw Exceeded(fmt::format("it takes more than {} s", limit->seconds_));
}

}  // namespace gorgon
