#include "coordinator/text/work_limit.h"

#include <fmt/core.h>

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

namespace gorgon {
namespace {

constexpr int kTicksPerCheck = 1 << 17;
constexpr long kMaxAllocatedBytes = 1L << 30;

thread_local WorkLimit* current_limit = nullptr;

double seconds_of(timeval time) {
  return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
}

long resident_pages() {
  long all = 0;
  long resident = 0;
  std::ifstream("/proc/self/statm") >> all >> resident;
  return resident;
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
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  const double now = seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime);
  if (limit->deadline_ == 0) {
    limit->deadline_ = now + limit->seconds_;
    limit->first_faults_ = usage.ru_minflt;
    limit->first_resident_pages_ = resident_pages();
  }
  if (now > limit->deadline_) throw Exceeded(fmt::format("it takes more than {} s", limit->seconds_));
  // Faults also count memory that was given back, and the process's size also other threads'.
  const long most_pages = kMaxAllocatedBytes / sysconf(_SC_PAGESIZE);
  if (usage.ru_minflt - limit->first_faults_ > most_pages &&
      resident_pages() - limit->first_resident_pages_ > most_pages)
    throw Exceeded("it takes more than 1 GiB");
}

}  // namespace gorgon
