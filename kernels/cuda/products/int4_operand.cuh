#pragma once

#include "kernels/cuda/products/int4_tiling.h"
#include "kernels/cuda/wgmma.cuh"
#include "kernels/weight.h"

// Turns 4-bit weights into the left operand of an FP8 wgmma, exactly and without a table: E4M3's first 16
// codes are the whole numbers 0 to 15, over 512. So a sign and a distance from the zero point make a byte.
namespace gorgon::cuda {

// Negative, since the sign that costs least is the wrong one.
inline constexpr float kInt4OperandUnit = -1.0F / 512;

class ZeroPoint {
 public:
  __device__ __forceinline__ explicit ZeroPoint(GroupScale scale)
      : bias_(kSigns - scale.zero() * 0x01010101U) {}

  __device__ __forceinline__ void widen(uint32_t word, uint32_t& from_low, uint32_t& from_high) const {
    const uint32_t high = word & 0xF0F0F0F0U;
    from_low = settled(signed_distances(word - high + bias_));
    from_high = settled(signed_distances((high >> 4) + bias_));
  }

 private:
  static constexpr uint32_t kSigns = 0x80808080U;

  static __device__ __forceinline__ uint32_t signed_distances(uint32_t biased) {
    return __vabsdiffu4(biased, kSigns) | (biased & kSigns);
  }

  uint32_t bias_;  // Added to a stored value, it sets the byte's top bit unless that is below the zero point.
};

inline constexpr int kRuns = kInt4GroupBytes / kRunBytes;

// Of a lane's two weight rows, which lie eight apart.
struct RowScales {
  float upper = 0;
  float lower = 0;
};

// A lane's share of one group of a warp's 16 weight rows, from a stage of the rings.
class StoredGroup {
 public:
  // The address that this lane gives for the group at `line`: the first of eight rows' lines, in shared
  // memory.
  static __device__ __forceinline__ uint32_t lane_address(uint32_t line) {
    const uint32_t row = threadIdx.x % 8;
    return line + row * kLineBytes + (threadIdx.x % 32 / 8 ^ row) * kRunBytes;
  }

  __device__ __forceinline__ StoredGroup(uint32_t words, uint32_t scales)
      : upper_scale_(scale_at(scales)), lower_scale_(scale_at(scales + 8 * kStepScaleBytes)) {
    load(upper_, words);
    load(lower_, words + 8 * kProductStepBytes);
  }

  __device__ __forceinline__ RowScales scales() const { return {upper_scale_.scale(), lower_scale_.scale()}; }

  __device__ __forceinline__ void widen(Range chosen) {
#pragma unroll
    for (int run = chosen.begin; run < chosen.end; ++run) {
      ZeroPoint(upper_scale_).widen(upper_[run], runs_[run][0], runs_[run][2]);
      ZeroPoint(lower_scale_).widen(lower_[run], runs_[run][1], runs_[run][3]);
    }
  }

  __device__ __forceinline__ const Fragment& run(int index) const { return runs_[index]; }

  // The compiler cannot see that products read them late.
  __device__ __forceinline__ void keep_runs() const {
#pragma unroll
    for (const Fragment& run : runs_) asm volatile("" ::"r"(run[0]), "r"(run[1]), "r"(run[2]), "r"(run[3]));
  }

 private:
  static __device__ __forceinline__ GroupScale scale_at(uint32_t address) {
    GroupScale scale;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(scale.bits) : "r"(address) : "memory");
    return scale;
  }

  static __device__ __forceinline__ void load(uint32_t (&runs)[kRuns], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(runs[0]), "=r"(runs[1]), "=r"(runs[2]), "=r"(runs[3])
                 : "r"(address)
                 : "memory");
  }

  GroupScale upper_scale_;
  GroupScale lower_scale_;
  uint32_t upper_[kRuns];
  uint32_t lower_[kRuns];
  Fragment runs_[kRuns] = {};
};

}  // namespace gorgon::cuda
