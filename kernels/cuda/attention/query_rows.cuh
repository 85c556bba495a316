#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_products.cuh"

namespace gorgon::cuda {

// The softmax of the two queries that a thread shares with its quad, in the layout of
// the tensor cores' results: element i belongs to query i / 2 % 2.
template <int kHeadDim>
class QueryRows {
 public:
  using Sums = float[kHeadDim / 2];

  Range spans[2] = {{0, INT_MAX}, {0, INT_MAX}};
  SoftmaxSums merged_sums[2] = {{kMasked, 0}, {kMasked, 0}};

  __device__ __forceinline__ void end_split() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float total = reduce_lanes<4>(totals_[side][0] + totals_[side][1], Sum{});
      factors_[side] = merge(merged_sums[side], {offsets_[side], total});
      offsets_[side] = kMasked;
      totals_[side][0] = totals_[side][1] = 0;
    }
  }

  // After end_split(), once the split's last product is done.
  __device__ __forceinline__ void merge_split(Sums& merged, const Sums& sums) const {
    if (__any_sync(kWholeWarp, factors_[0].earlier != 1 || factors_[1].earlier != 1)) {
#pragma unroll
      for (int i = 0; i < kHeadDim / 2; ++i) merged[i] *= factors_[i / 2 % 2].earlier;
    }
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) merged[i] = fmaf(sums[i], factors_[i / 2 % 2].later, merged[i]);
  }

  // For callers that merge by themselves.
  __device__ __forceinline__ MergeFactors merge_factors(int side) const { return factors_[side]; }

  // What all of the warp's queries see.
  __device__ __forceinline__ Range common_span() const {
    return {__reduce_max_sync(kWholeWarp, max(spans[0].begin, spans[1].begin)),
            __reduce_min_sync(kWholeWarp, min(spans[0].end, spans[1].end))};
  }

  // Turns the scores of the first kSides queries into weights.
  template <int kSides>
  __device__ __forceinline__ void weigh_tile(Scores& scores, int start, bool masks, float scale) {
    const auto score = [&](int side, int i) -> float& { return scores[i / 2 * 4 + 2 * side + i % 2]; };
    if (masks) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const int first = start + static_cast<int>(threadIdx.x) % 4 * 2;
        const Range seen{spans[side].begin - first, spans[side].end - first};
#pragma unroll
        for (int i = 0; i < 16; ++i)
          score(side, i) = seen.contains(i / 2 * 8 + i % 2) ? score(side, i) : kMasked;
      }
    }
    float largest[kSides];
    bool moves = false;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      largest[side] = combine_in_pairs<16>([&](int i) { return score(side, i); }, FloatMax{}) * scale;
      moves |= largest[side] > offsets_[side] + kTileSlack;
    }
    rescales_ = __any_sync(kWholeWarp, moves);
    if (rescales_) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        carried_[side] = follow(offsets_[side], reduce_lanes<4>(largest[side], FloatMax{}), kTileSlack);
        for (float& total : totals_[side]) total *= carried_[side];
      }
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
#pragma unroll
      for (int i = 0; i < 16; ++i) score(side, i) = weight_of(score(side, i), scale, offsets_[side]);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd)
        totals_[side][odd] += combine_in_pairs<8>([&](int i) { return score(side, 2 * i + odd); }, Sum{});
    }
  }

  // For a tile without masks, the same weights, packed, with no search for the largest score: one that would
  // move an offset shows as a large sum. Then it returns false, and weigh_tile() must do the tile.
  template <class Element, int kSides>
  __device__ __forceinline__ bool weigh_usual_tile(const Scores& scores, Fragment (&weights)[4],
                                                   float scale) {
    constexpr float kSafeSum = 0.9F * (1 << static_cast<int>(kTileSlack));
    float added[kSides][2];
    bool safe = true;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      float own[16];
#pragma unroll
      for (int i = 0; i < 16; ++i)
        own[i] = power_of_two(fmaf(scores[i / 2 * 4 + 2 * side + i % 2], scale, -offsets_[side]));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights[i / 2][i % 2 * 2 + side] = pack_pair<Element>(own[2 * i], own[2 * i + 1]);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        added[side][odd] = combine_in_pairs<8>([&](int i) { return own[2 * i + odd]; }, Sum{});
        safe &= added[side][odd] < kSafeSum;
      }
    }
    if (!__all_sync(kWholeWarp, safe)) return false;
#pragma unroll
    for (int i = 0; i < 2 * kSides; ++i) totals_[i / 2][i % 2] += added[i / 2][i % 2];
    return true;
  }

  // After weigh_tile(), once the tile before is in the sums.
  __device__ __forceinline__ void rescale(Sums& sums) const {
    if (!rescales_) return;
#pragma unroll
    for (int i = 0; i < kHeadDim / 2; ++i) sums[i] *= carried_[i / 2 % 2];
  }

 private:
  float offsets_[2] = {kMasked, kMasked};
  float totals_[2][2] = {};
  float carried_[2] = {1, 1};
  bool rescales_ = false;
  MergeFactors factors_[2];
};

}  // namespace gorgon::cuda
