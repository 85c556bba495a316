#include "coordinator/engine_stats.h"

#include <algorithm>

namespace gorgon {

void LatencyHistogram::observe(double seconds) {
  ++counts[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  ++count;
  sum += seconds;
}

}  // namespace gorgon
