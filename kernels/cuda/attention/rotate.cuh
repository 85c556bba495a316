#pragma once

#include "kernels/attention_args.h"
#include "kernels/cuda/device.cuh"

// What RotateArgs describes, for a kernel of its own or for spare blocks of attention's.
namespace gorgon::cuda {

// RoPE, on one dimension of each half of a head.
__device__ __forceinline__ float2 rotated(float first, float second, float cos, float sin) {
  return {first * cos - second * sin, second * cos + first * sin};
}

inline int rotating_threads(const RotateArgs& args) { return args.qkv.rows * (args.qkv.cols / (2 * kPack)); }

// One thread's share of a head: a pack from each half, which RoPE mixes.
struct HeadSlice {
  Eight halves[2];

  template <class Source, class Combine>
  __device__ __forceinline__ void combine_with(const Source* source, int half_dim, Combine combine) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Eight other = load_floats<kPack>(source + side * half_dim);
#pragma unroll
      for (int i = 0; i < kPack; ++i) halves[side].at[i] = combine(halves[side].at[i], other.at[i]);
    }
  }

  template <class Target>
  __device__ __forceinline__ void store(Target* target, int half_dim, float factor) const {
    store_floats(target, halves[0] * factor);
    store_floats(target + half_dim, halves[1] * factor);
  }
};

// The work of one of the rotating_threads(), in whole warps. It awaits earlier kernels.
template <class Element, int kHeadDim>
__device__ __forceinline__ void rotate_slice(const RotateArgs& args, const Matrix& queries, int thread) {
  constexpr int kHalf = kHeadDim / 2;
  constexpr int kLanes = kHalf / kPack;
  const int heads = args.query_heads + 2 * args.kv.kv_heads;
  const int wanted = thread / kLanes;
  // Spare threads go through the motions, because the shuffles need whole warps.
  const bool spare = wanted >= args.qkv.rows * heads;
  const int row = spare ? 0 : wanted / heads;
  const int head = wanted % heads;
  const int dim = thread % kLanes * kPack;
  const int kv_head = head - args.query_heads;
  const bool is_value = kv_head >= args.kv.kv_heads;
  const KvCell cell = args.rows[row].cell;
  const auto turns =
      load_floats<2 * kPack>(&args.rotations[int64_t{args.rows[row].position} * kHalf + dim].cos);
  await_earlier_kernels();

  HeadSlice slice{};
  if (!spare) slice.combine_with(args.qkv.row<Element>(row) + head * kHeadDim + dim, kHalf, Sum{});
  if (args.bias != nullptr) slice.combine_with(args.bias + head * kHeadDim + dim, kHalf, Sum{});
  if (args.query_norm != nullptr) {
    float squares = 0;
    for (const Eight& values : slice.halves) {
      for (const float value : values.at) squares = fmaf(value, value, squares);
    }
    const float norm = rsqrtf(reduce_lanes<kLanes>(squares, Sum{}) / kHeadDim + args.norm_epsilon);
    if (!is_value) {
      slice.combine_with((kv_head < 0 ? args.query_norm : args.key_norm) + dim, kHalf,
                         [&](float value, float weight) { return value * norm * weight; });
    }
  }
  if (spare) return;
  if (!is_value) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float2 pair =
          rotated(slice.halves[0].at[i], slice.halves[1].at[i], turns.at[2 * i], turns.at[2 * i + 1]);
      slice.halves[0].at[i] = pair.x;
      slice.halves[1].at[i] = pair.y;
    }
  }

  if (kv_head < 0) return slice.store(queries.row<Element>(row) + head * kHeadDim + dim, kHalf, 1);
  if (cell == kNoCell) return;
  // Masked values are still multiplied, by zero, so a NaN would spread to rows that cannot see it, and
  // from them into the prefix cache.
  if (is_value) {
    constexpr float kLargest = std::is_same_v<Element, half> ? 65504.0F : 0x1p127F;
    for (Eight& values : slice.halves) {
      for (float& value : values.at) value = fminf(fmaxf(value, -kLargest), kLargest);
    }
  }
  const KvLayer& kv = args.kv;
  const int64_t offset =
      kv.key_offset(cell, kv_head % kv.kv_heads) + (is_value ? kv.value_distance() : 0) + dim;
  if (kv.dtype == DType::FP8) {
    slice.store(static_cast<Float8*>(kv.data) + offset, kHalf,
                reciprocal(is_value ? kv.value_scale : kv.key_scale));
  } else {
    slice.store(static_cast<Element*>(kv.data) + offset, kHalf, 1);
  }
}

}  // namespace gorgon::cuda
