#pragma once

#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/matrix.h"

namespace gorgon::cuda {

// Evenly spread pieces of a later product's weight, to bring into L2. A product whose ring is full long
// before its inputs exist would leave memory idle.
class WeightPrefetch {
 public:
  explicit WeightPrefetch(const Matrix& weight) {
    const auto pieces = static_cast<int>(weight.rows * weight.row_bytes() / kPieceBytes);
    if (pieces == 0) return;
    const int every = ceil_div(pieces, kMostPieces);
    first_ = weight.row(0);
    pieces_ = pieces / every;
    stride_ = every * kPieceBytes;
  }

#if GORGON_WGMMA
  __device__ bool is_empty() const { return pieces_ == 0; }

  // For one thread of each block.
  __device__ void run_until(Barrier& done, int parity) const {
    for (int piece = static_cast<int>(blockIdx.x); piece < pieces_ && !done.has_passed(parity);
         piece += static_cast<int>(gridDim.x)) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first_ + int64_t{piece} * stride_),
                   "n"(kPieceBytes));
    }
  }
#endif

 private:
  static constexpr int kPieceBytes = 1024;
  static constexpr int kMostPieces = 12 << 10;  // More only holds up the small kernels' loads.

  const std::byte* first_ = nullptr;
  int pieces_ = 0;
  int stride_ = 0;
};

}  // namespace gorgon::cuda
