#include "kernels/cuda/device.cuh"
#include "kernels/cuda/kernels.h"

// One warp for each row and head merges the splits, the sinks and the tail, always in that order.
namespace gorgon::cuda {
namespace {

constexpr int kWarps = 4;

struct FinishArgs {
  AttentionArgs attention;
  AttentionParts parts;
  float score_scale;
};

// A running softmax. Each lane holds kDims of the head's dimensions.
template <int kDims>
struct Merged {
  SoftmaxSums sums{-INFINITY, 0};
  Floats<kDims> values{};

  __device__ __forceinline__ void raise_largest(float largest) {
    if (!(largest > sums.largest)) return;
    const float carried = exp2f(sums.largest - largest);
    sums = {largest, sums.total * carried};
    values = values * carried;
  }

  // `part.largest` may not be above the running one.
  __device__ __forceinline__ void add(SoftmaxSums part, const Floats<kDims>& part_values) {
    const float weight = exp2f(part.largest - sums.largest);
    sums.total = fmaf(weight, part.total, sums.total);
#pragma unroll
    for (int i = 0; i < kDims; ++i) values.at[i] = fmaf(weight, part_values.at[i], values.at[i]);
  }
};

template <int kDims>
__device__ __forceinline__ float warp_dot(const Floats<kDims>& a, const Floats<kDims>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return reduce_lanes(sum, Sum{});
}

// Only the splits that hold a tile of the span have written anything.
template <int kDims>
__device__ __forceinline__ void add_splits(Merged<kDims>& merged, const AttentionParts& parts, int64_t query,
                                           Range span) {
  constexpr int kBatch = 8;
  if (span.size() <= 0) return;
  const int first_tile = span.begin / kAttentionTile;
  const int count = min((span.end - 1) / kAttentionTile - first_tile + 1, parts.splits);
  const int first_split = first_tile % parts.splits;
  for (int done = 0; done < count; done += kBatch) {
    SoftmaxSums sums[kBatch];
    Floats<kDims> values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i >= count) break;
      const int split = first_split + done + i;
      const int64_t part = query * parts.splits + (split < parts.splits ? split : split - parts.splits);
      sums[i] = parts.sums[part];
      values[i] = load_floats<kDims>(parts.values + (part * 32 + threadIdx.x % 32) * kDims);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i >= count) break;
      merged.raise_largest(sums[i].largest);
      merged.add(sums[i], values[i]);
    }
  }
}

// Turns the query back by `positions`. Lanes 16 apart hold the two halves of each pair.
template <int kDims>
__device__ __forceinline__ Floats<kDims> turned_back(Floats<kDims> query, const Rotation* rotations,
                                                     int positions) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    const Rotation turn = rotations[(int64_t{positions} * 16 + lane % 16) * kDims + i];
    query.at[i] = query.at[i] * turn.cos + shuffle_xor(query.at[i], 16) * (lane < 16 ? turn.sin : -turn.sin);
  }
  return query;
}

template <class Element, class Stored, int kHeadDim>
__global__ void __launch_bounds__(kWarps * 32) finish_kernel(const __grid_constant__ FinishArgs args) {
  constexpr int kDims = kHeadDim / 32;
  using StoredPack = Pack<Stored, kDims>;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const int index = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  if (index >= attention.row_range.size() * attention.query_heads) return;
  const int row = attention.row_range.begin + index / attention.query_heads;
  const int head = index % attention.query_heads;
  const int dim = static_cast<int>(threadIdx.x) % 32 * kDims;
  const KvLayer& kv = attention.kv;
  const int kv_head = head / (attention.query_heads / kv.kv_heads);
  const auto key_at = [&](KvCell cell) {
    return static_cast<const Stored*>(kv.data) + kv.key_offset(cell, kv_head) + dim;
  };
  const RowInfo info = attention.rows[row];
  await_earlier_kernels();

  const auto packed_query =
      Pack<Element, kDims>::load(attention.qkv.row<Element>(row) + head * kHeadDim + dim);
  StoredPack keys[kMaxStepTokens];
  StoredPack values[kMaxStepTokens];
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    if (i >= info.tail_count) break;
    keys[i] = StoredPack::load(key_at(info.tail[i]));
    values[i] = StoredPack::load(key_at(info.tail[i]) + kv.value_distance());
  }

  Merged<kDims> merged;
  add_splits(merged, args.parts, index, info.span);
  const auto add_position = [&](const Floats<kDims>& query, StoredPack key, StoredPack value) {
    const float score = warp_dot(query, key.floats()) * args.score_scale;
    merged.raise_largest(score);
    merged.add({score, 1}, value.floats());
  };
  const Floats<kDims> query = packed_query.floats();
  if (info.sink_count > 0) {
    const auto sink_query = turned_back(query, attention.rotations, info.span.begin - info.sink_count);
    for (int position = 0; position < info.sink_count; ++position) {
      const Stored* key = key_at(cell_of(attention.segments[info.segment].pages, position));
      add_position(sink_query, StoredPack::load(key), StoredPack::load(key + kv.value_distance()));
    }
  }
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    if (i >= info.tail_count) break;
    add_position(query, keys[i], values[i]);
  }
  const float factor = merged.sums.total == 0 ? 0 : kv.value_scale / merged.sums.total;
  store_floats(attention.out.row<Element>(row) + head * kHeadDim + dim, merged.values * factor);
}

}  // namespace

void finish_attention(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  const LaunchShape shape{dim3(ceil_div(args.row_range.size() * args.query_heads, kWarps)), kWarps * 32};
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<64, 128>(args.kv.head_dim, [&](auto head_dim) {
      constexpr int kHeadDim = decltype(head_dim)::value;
      launch(queue,
             args.kv.dtype == DType::FP8 ? finish_kernel<Element, Float8, kHeadDim>
                                         : finish_kernel<Element, Element, kHeadDim>,
             shape, FinishArgs{args, parts, score_scale(args.kv)});
    });
  });
}

}  // namespace gorgon::cuda
