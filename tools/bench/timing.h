#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/backend.h"

namespace gorgon {

inline double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

// The first run is a warm-up.
inline double median_of_runs(int runs, const std::function<double()>& run) {
  run();
  std::vector<double> values(runs);
  std::ranges::generate(values, run);
  return median(values);
}

inline double device_seconds(Backend& backend, const std::function<void()>& work) {
  const Mark start = backend.mark();
  work();
  const Mark end = backend.mark();
  backend.synchronize();
  return backend.seconds_between(start, end);
}

}  // namespace gorgon
