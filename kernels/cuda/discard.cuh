#pragma once

#include <cstdint>

#include "kernels/matrix.h"

// Activations that nothing will read again are dropped from L2. Written back amid a stream of reads, they
// would take up to three times their share of the memory's time.
namespace gorgon::cuda {

// A discard also holds up its kernel a little.
constexpr bool is_worth_discarding(int rows) { return rows > 128; }

// The whole lines of a range, by the `thread`th of `threads`. Their contents become undefined.
__device__ __forceinline__ void discard_lines(const void* first, size_t bytes, int thread, int threads) {
  constexpr uintptr_t kLine = 128;
  const auto begin = reinterpret_cast<uintptr_t>(first);
  for (uintptr_t line = round_up(begin, kLine) + kLine * thread; line + kLine <= begin + bytes;
       line += kLine * threads)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

__device__ __forceinline__ void discard_row(const Matrix& matrix, int row, int thread, int threads) {
  discard_lines(matrix.row(row), static_cast<size_t>(matrix.cols) * size_of(matrix.dtype), thread, threads);
}

}  // namespace gorgon::cuda
