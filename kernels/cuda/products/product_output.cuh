#pragma once

#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/products/add_parts.cuh"
#include "kernels/cuda/products/product_tiling.h"
#include "kernels/matrix.h"

// The epilogue of a streaming product, with its split-K reduction. The next kernel waits for every
// instruction here, so all addresses are worked out before the sums exist. A thread's sums come in groups of
// four, for eight input rows each.
namespace gorgon::cuda {

struct ProductTarget {
  Matrix out;
  int weight_rows;
  const float* weight_scales;
  const float* input_scales;
  bool gated;
};

#if GORGON_WGMMA

// Adds up the parts of a split K. Block p of the cluster finishes every group g with g % split == p.
template <int kGroups>
class PartExchange {
 public:
  template <class Tiling>
  __device__ PartExchange(const Tiling& tiling, uint32_t shared, int part, Barrier& arrived)
      : part_(part),
        mine_(settled(shared + tiling.exchange_offset() + threadIdx.x * 16)),
        group_bytes_(settled(tiling.exchange_group_bytes())),
        arrived_(arrived) {}

  // Leaves the totals of this block's groups at the front of `sums`.
  template <int kSplit>
  __device__ __forceinline__ void run(float (&sums)[4 * kGroups]) const {
    constexpr int kRounds = ceil_div(kGroups, kSplit);
    const auto place = [&](int slot, int round) { return mine_ + (slot * kRounds + round) * group_bytes_; };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int owner = group % kSplit;
      if (owner != part_)
        push_to_block(owner, place(slot_of_part(part_, owner), group / kSplit), sums + 4 * group, arrived_);
    }
    arrived_.wait(0);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Floats<4> others[kSplit - 1];
#pragma unroll
      for (int slot = 0; slot < kSplit - 1; ++slot)
        others[slot] =
            load_floats<4>(static_cast<const float*>(__cvta_shared_to_generic(place(slot, round))));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float own = sums[4 * round * kSplit + i];
#pragma unroll
        for (int owner = 1; owner < (kSplit < kGroups ? kSplit : kGroups); ++owner) {
          own = owner == part_ ? sums[4 * (round * kSplit + owner) + i] : own;
        }
        sums[4 * round + i] = add_parts<kSplit>(own, part_, [&](int slot) { return others[slot].at[i]; });
      }
    }
  }

 private:
  int part_;
  uint32_t mine_;
  int group_bytes_;
  Barrier& arrived_;
};

// Scales and stores one warp's 16 weight rows. With a gated weight, they are eight gates and their ups.
template <int kGroups, bool kScaled>
class TileWriter {
 public:
  // The groups begin at `inputs.begin`, and lie `input_step` rows apart.
  __device__ TileWriter(const ProductTarget& target, int first_row, Range inputs, int input_step,
                        const float* input_scales)
      : target_(target), input_step_(input_step), input_scales_(input_scales + lane() % 4 * 2) {
    const int row = first_row + lane() / 4;
    for (int side = 0; kScaled && side < 2; ++side) {
      if (row + 8 * side < target.weight_rows) weight_scales_[side] = target.weight_scales[row + 8 * side];
    }
    // FP32 is stored as the thread holds it. 16-bit values are transposed first, to make pairs.
    const bool wide = target.out.dtype == DType::F32;
    const int input = inputs.begin + (wide ? lane() % 4 * 2 : lane() / 4);
    const int offset = wide ? lane() / 4 : lane() % 4 * 2;
    const int col = (target.gated ? first_row / 2 : first_row) + offset;
    place_ = settled(target.out.row(input) + col * size_of(target.out.dtype));
    row_bytes_ = settled(static_cast<int>(target.out.row_bytes()));
    inputs_left_ = settled(first_row + offset < target.weight_rows ? inputs.end - input : 0);
    lower_inputs_left_ = settled(first_row + offset + 8 < target.weight_rows ? inputs_left_ : 0);
    groups_ = settled(first_row < target.weight_rows ? ceil_div(inputs.size(), input_step) : 0);
  }

  __device__ __forceinline__ void write(const float (&sums)[4 * kGroups]) const {
    if (target_.out.dtype == DType::F32) {
      for_each_group(sums, [&](const Floats<4>& values, std::byte* place, int ahead) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (ahead + i % 2 < (i < 2 ? inputs_left_ : lower_inputs_left_)) {
            reinterpret_cast<float*>(place + i % 2 * row_bytes_)[i / 2 * 8] = values.at[i];
          }
        }
      });
    } else if (target_.out.dtype == DType::BF16) {
      write_pairs<BFloat16>(sums);
    } else {
      write_pairs<half>(sums);
    }
  }

 private:
  template <class Store>
  __device__ __forceinline__ void for_each_group(const float (&sums)[4 * kGroups], Store store) const {
    constexpr bool kHoldsAllScales = kGroups <= 8;  // More would not fit the registers.
    float2 input_scales[kGroups];
    const auto load_scales = [&](int group) {
      input_scales[group] = *reinterpret_cast<const float2*>(input_scales_ + group * input_step_);
    };
#pragma unroll
    for (int group = 0; kScaled && kHoldsAllScales && group < kGroups; ++group) {
      if (group < groups_) load_scales(group);
    }
    std::byte* place = place_;
#pragma unroll
    for (int group = 0; group < kGroups; ++group, place += input_step_ * row_bytes_) {
      if (group >= groups_) break;
      if (kScaled && !kHoldsAllScales) load_scales(group);
      Floats<4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values.at[i] = sums[4 * group + i];
        if (kScaled)
          values.at[i] = values.at[i] * weight_scales_[i / 2] *
                         (i % 2 == 0 ? input_scales[group].x : input_scales[group].y);
      }
      store(values, place, group * input_step_);
    }
  }

  template <class Out>
  __device__ __forceinline__ void write_pairs(const float (&sums)[4 * kGroups]) const {
    if (target_.gated) {
      for_each_group(sums, [&](const Floats<4>& values, std::byte* place, int ahead) {
        const uint32_t pair =
            transposed_pair<Out>(gated(values.at[0], values.at[2]), gated(values.at[1], values.at[3]));
        if (ahead < inputs_left_) *reinterpret_cast<uint32_t*>(place) = pair;
      });
    } else {
      for_each_group(sums, [&](const Floats<4>& values, std::byte* place, int ahead) {
        const uint32_t upper = transposed_pair<Out>(values.at[0], values.at[1]);
        const uint32_t lower = transposed_pair<Out>(values.at[2], values.at[3]);
        if (ahead < inputs_left_) *reinterpret_cast<uint32_t*>(place) = upper;
        if (ahead < lower_inputs_left_) *reinterpret_cast<uint32_t*>(place + 8 * sizeof(Out)) = lower;
      });
    }
  }

  const ProductTarget& target_;
  int input_step_;
  const float* input_scales_;
  float weight_scales_[2] = {1, 1};
  std::byte* place_;
  int row_bytes_;
  int inputs_left_;
  int lower_inputs_left_;
  int groups_;
};

#endif

}  // namespace gorgon::cuda
