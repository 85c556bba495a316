#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/bulk_copy.cuh"

namespace gorgon::cuda {

// One tile's FP8 keys or values in one warp's shared memory. Beside our products, loads to registers
// do not keep the memory busy.
template <int kHeadDim, bool kKeys>
class StagedBytes {
 public:
  __device__ explicit StagedBytes(char* place) : place_(place) {}

  // By cp.async, in whole lines. From `positions` on, it gives zeros.
  __device__ __forceinline__ void copy_page(int page, const char* source, int positions = kPageTokens) const {
    constexpr int kPassBytes = 32 * 16;
    const int mine = static_cast<int>(threadIdx.x % 32) * 16;
    const uint64_t policy = evict_first_policy();
#pragma unroll
    for (int pass = 0; pass < kPageTokens * kHeadDim; pass += kPassBytes) {
      const int within = pass % kGroupBytes + mine;
      const uint32_t target = shared_address(place_) + page * kPageTokens * kHeadDim +
                              pass / kGroupBytes * kGroupBytes +
                              swizzled(within / kHeadDim, within % kHeadDim);
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target),
                   "l"(source + mine + pass),
                   "r"(positions == kPageTokens || mine + pass < positions * kHeadDim ? 16 : 0), "l"(policy)
                   : "memory");
    }
  }

  // From a position in one of the tile's groups of eight.
  template <int kBytes>
  __device__ __forceinline__ void read(uint32_t* words, int group, int position, int dim) const {
    const auto pack = Pack<Float8, kBytes>::load(
        reinterpret_cast<const Float8*>(place_ + group * kGroupBytes + swizzled(position, dim)));
    memcpy(words, &pack, kBytes);
  }

 private:
  static constexpr int kGroupBytes = 8 * kHeadDim;

  // Lanes that read together take two neighbouring positions' keys, or every other position's values.
  static __device__ int swizzled(int position, int dim) {
    const int turn = !kKeys ? position & 6 : kHeadDim == kLineBytes ? position % 2 * 4 : 0;
    return (position * kHeadDim + dim) ^ 16 * turn;
  }

  char* place_;
};

}  // namespace gorgon::cuda
