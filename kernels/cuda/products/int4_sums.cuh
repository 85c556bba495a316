#pragma once

#include "kernels/cuda/products/int4_operand.cuh"
#include "kernels/cuda/products/int4_tiling.h"
#include "kernels/cuda/products/ring_signals.cuh"

// The inner loop of the W4A8 GEMM. The tensor cores sum one group of 128 at a time, which is then scaled and
// added in FP32.
namespace gorgon::cuda {

#if GORGON_WGMMA

// Where the stages of a block's rings lie in shared memory.
template <int kRows>
class Int4Rings {
 public:
  static constexpr int kInputGroups = input_stage_groups(kRows);
  static constexpr int kGroupInputBytes = kRows * kInt4Group;

  __device__ explicit Int4Rings(const Int4Tiling& tiling)
      : tiling_(tiling), shared_(aligned_dynamic_shared()) {}

  __device__ uint32_t start() const { return shared_; }
  __device__ uint32_t inputs(int stage) const { return shared_ + stage * kInputGroups * kGroupInputBytes; }
  __device__ uint32_t weights(int stage) const {
    return shared_ + tiling_.weight_offset() + stage * tiling_.weight_stage_bytes();
  }
  __device__ uint32_t scales(int stage) const {
    return shared_ + tiling_.scale_offset() + stage * tiling_.scale_stage_bytes();
  }

 private:
  const Int4Tiling& tiling_;
  uint32_t shared_;
};

// Drains the rings for one warp, whose 16 weight rows begin at `row` of the tile.
template <int kRows>
class Int4Summer {
 public:
  static constexpr int kSums = kRows / 2;

  __device__ Int4Summer(const Int4Tiling& tiling, const Int4Rings<kRows>& rings, RingSignals& signals,
                        int row)
      : tiling_(tiling),
        signals_(held(signals)),
        first_words_(settled(StoredGroup::lane_address(rings.weights(0) + row * kProductStepBytes))),
        first_scales_(settled(rings.scales(0) + (row + threadIdx.x % 32 / 4) * kStepScaleBytes)),
        first_inputs_(tile_descriptor(uniform(rings.inputs(0)), kSwizzleBytes)) {}

  // No product may run across a loop's end: ptxas would forget that it still reads its registers.
  __device__ __forceinline__ void sum(float (&sums)[kSums], int steps) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = 0;
    signals_.weight_full[weights_.stage].wait(weights_.parity);
    StoredGroup group = load(0);
    group.widen({0, kRunsAhead});
    signals_.input_full[inputs_.stage].wait(inputs_.parity);
#pragma unroll 1
    do {
      if constexpr (kPaired) inputs_.stage = 0;  // As it is; saying so makes every stage a constant.
#pragma unroll
      for (int index = 0; index < kStepGroups; ++index) add_group(sums, group, index, steps > 1);
    } while (--steps > 0);
    release_weights();
  }

 private:
  static constexpr bool kPaired = kRows == kPairedInputs;
  static constexpr int kInputGroups = Int4Rings<kRows>::kInputGroups;
  static constexpr int kGroupInputBytes = Int4Rings<kRows>::kGroupInputBytes;
  // For want of registers, many inputs go in two chunks, and the most leave the widening until it is needed.
  static constexpr int kChunkSums = kRows < kTileInputs ? kSums : kSums / 2;
  static constexpr int kRunsAhead = kPaired ? 0 : kRuns;

  // Or ptxas would work out its address anew for each use, from a slow special register.
  static __device__ RingSignals& held(RingSignals& signals) {
    return *static_cast<RingSignals*>(__cvta_shared_to_generic(uniform(shared_address(&signals))));
  }

  // Leaves the next one in `group`, loaded and widened while this one's last chunk multiplies.
  __device__ __forceinline__ void add_group(float (&sums)[kSums], StoredGroup& group, int index,
                                            bool more_steps) {
    const int offset = index % kInputGroups * kGroupInputBytes;
    float unscaled[kChunkSums];
    if constexpr (kRunsAhead > 0) start_products(unscaled, group, {0, kRunsAhead}, offset);
#pragma unroll
    for (int run = kRunsAhead; run < kRuns; run += 2) {
      group.widen({run, run + 2});
      start_products(unscaled, group, {run, run + 2}, offset);
    }
    commit_products();
    if constexpr (kChunkSums < kSums) {
      await_products();
      add_scaled(sums, unscaled, group.scales());
      start_products(unscaled, group, {0, kRuns}, offset + kGroupInputBytes / 2);
      commit_products();
    }

    const bool ends_step = index + 1 == kStepGroups;
    if (ends_step && more_steps) {
      release_weights();
      signals_.weight_full[weights_.stage].wait(weights_.parity);
    }
    StoredGroup next = load((index + 1) % kStepGroups);
    next.widen({0, kRunsAhead});
    const int input_stage = inputs_.stage;
    const bool ends_stage = (index + 1) % kInputGroups == 0;
    if (ends_stage) inputs_.advance(kInt4InputStages);
    // Also where it is sure to pass: without its branch, ptxas would widen after the products' wait.
    if (!ends_step || more_steps) signals_.input_full[inputs_.stage].wait(inputs_.parity);

    await_products();
    group.keep_runs();
    if (ends_stage) signals_.input_free[input_stage].arrive_for_warp({kPaired ? 2 : 1});
    add_scaled(sums + kSums - kChunkSums, unscaled, group.scales());
    group = next;
  }

  __device__ __forceinline__ StoredGroup load(int index) const {
    // Two groups share a line, and the swizzle is an exclusive or.
    const uint32_t words =
        ((first_words_ + weights_.stage * tiling_.weight_stage_bytes()) ^ index % 2 * kInt4GroupBytes) +
        index / 2 * kSwizzleBytes;
    return {words, first_scales_ + weights_.stage * tiling_.scale_stage_bytes() +
                       index * uint32_t{sizeof(GroupScale)}};
  }

  // Of the inputs that lie `offset` bytes into their stage.
  __device__ __forceinline__ void start_products(float (&unscaled)[kChunkSums], const StoredGroup& group,
                                                 Range chosen, int offset) const {
    // Unless it is settled, every offset's descriptor would be kept in registers.
    const uint64_t inputs = advanced(settled(first_inputs_), inputs_.stage * kInputGroups * kGroupInputBytes);
    begin_products();
#pragma unroll
    for (int run = chosen.begin; run < chosen.end; ++run)
      multiply(Float8{}, unscaled, group.run(run), advanced(inputs, offset + 32 * run), run > 0);
  }

  static __device__ __forceinline__ void add_scaled(float* sums, float (&unscaled)[kChunkSums],
                                                    RowScales scales) {
    pin(unscaled);
    // Volatile, or the compiler would put these off, and run out of registers.
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) {
      asm volatile("fma.rn.f32 %0, %1, %2, %0;"
                   : "+f"(sums[i])
                   : "f"(unscaled[i]), "f"(i % 4 < 2 ? scales.upper : scales.lower));
    }
  }

  __device__ __forceinline__ void release_weights() {
    signals_.weight_free[weights_.stage].arrive_for_warp();
    weights_.advance(tiling_.weight_stages);
  }

  const Int4Tiling& tiling_;
  RingSignals& signals_;
  uint32_t first_words_;
  uint32_t first_scales_;
  uint64_t first_inputs_;
  RingCursor weights_;
  RingCursor inputs_;
};

#endif

}  // namespace gorgon::cuda
