#pragma once

#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/matrix.h"

namespace gorgon::cuda {

// Evenly spread pieces of a later product's weight, to bring into L2. A wide tree's attention would leave
// memory idle, and so would a product whose ring is full long before its inputs exist.
class WeightPrefetch {
 public:
  explicit WeightPrefetch(const Matrix& weight, int most_bytes = kMostBytes) {
    const auto pieces = static_cast<int>(weight.rows * weight.row_bytes() / kPieceBytes);
    if (pieces == 0) return;
    const int every = ceil_div(pieces, most_bytes / kPieceBytes);
    first_ = weight.row(0);
    pieces_ = pieces / every;
    stride_ = every * kPieceBytes;
  }

#if GORGON_WGMMA
  __device__ bool is_empty() const { return pieces_ == 0; }

  // For one thread of each block.
  __device__ void run_until(Barrier& done, int parity) const {
    for (int piece = static_cast<int>(blockIdx.x); piece < pieces_ && !done.has_passed(parity);
         piece += static_cast<int>(gridDim.x))
      fetch(piece);
  }

  // All of it, for the `index`th of `count` threads.
  __device__ void run(int index, int count) const {
    for (int piece = index; piece < pieces_; piece += count) fetch(piece);
  }
#endif

 private:
  static constexpr int kPieceBytes = 1024;
  static constexpr int kMostBytes = 12 << 20;  // More only holds up the small kernels' loads.

#if GORGON_WGMMA
  __device__ void fetch(int piece) const { prefetch_bytes(first_ + int64_t{piece} * stride_, kPieceBytes); }
#endif

  const std::byte* first_ = nullptr;
  int pieces_ = 0;
  int stride_ = 0;
};

}  // namespace gorgon::cuda
