#pragma once

#include <vector>

#include "comm/collectives/collectives.h"

namespace gorgon {

// Medians of one call among many in a recording.
struct ExchangeTime {
  int rows = 0;
  double sum_seconds = 0;
  double sum_and_norm_seconds = 0;  // To FP8.
};

// The most rows that time_exchange() takes.
inline constexpr int kMostTimedRows = 2048;

// From one row to that many. Every rank calls it together.
std::vector<ExchangeTime> time_exchange(Backend& backend, Collectives& collectives, int width, DType dtype);

}  // namespace gorgon
