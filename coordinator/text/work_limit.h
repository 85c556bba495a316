#pragma once

#include <atomic>
#include <stdexcept>

namespace gorgon {

// Bounds the processor time and the memory that this thread takes while the object lives, in code that calls
// tick(). Processor time, so that a busy machine refuses no more than an idle one.
class WorkLimit {
 public:
  struct Exceeded : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // The work also ends once `abandoned` is true.
  explicit WorkLimit(double seconds, const std::atomic<bool>* abandoned = nullptr);
  WorkLimit(const WorkLimit&) = delete;
  ~WorkLimit();

  // A tick stands for some nanoseconds of work. Throws Exceeded.
  static void tick(int count = 1) {
    ticks_left_ -= count;
    if (ticks_left_ < 0) check();
  }

 private:
  static void check();

  static inline thread_local int ticks_left_ = 0;

  double seconds_;
  // These are set by the first check, since most work ends before it.
  double deadline_ = 0;
  long first_faults_ = 0;
  long first_resident_pages_ = 0;
  const std::atomic<bool>* abandoned_;
};

}  // namespace gorgon
