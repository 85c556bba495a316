#include "kernels/cuda/device.cuh"
#include "kernels/cuda/kernels.h"

// One warp for each row and head merges the splits, the tail and the sinks. Each of those parts has a
// lane of its own for its weight, so the arithmetic depends on nothing but the row.
namespace gorgon::cuda {
namespace {

constexpr int kTailLane = kMaxAttentionSplits;
constexpr int kSinkLane = kTailLane + kMaxStepTokens;
static_assert(kSinkLane < 32);

struct FinishArgs {
  AttentionArgs attention;
  AttentionParts parts;
  float score_scale;
};

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }

template <int kDims>
__device__ __forceinline__ float warp_dot(const Floats<kDims>& a, const Floats<kDims>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return reduce_lanes(sum, Sum{});
}

template <int kDims>
__device__ __forceinline__ void add_weighted(Floats<kDims>& sum, float weight, const Floats<kDims>& values) {
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum.at[i] = fmaf(weight, values.at[i], sum.at[i]);
}

// One bit for each split that holds a tile of the span. The others have written nothing.
__device__ __forceinline__ uint32_t written_splits(Range span, int splits) {
  const int my_tile = first_tile_of(span, lane(), splits);
  return __ballot_sync(kWholeWarp, lane() < splits && span.size() > 0 && my_tile * kAttentionTile < span.end);
}

// Turns the query back by `positions`. Lanes 16 apart hold the two halves of each pair.
template <int kDims>
__device__ __forceinline__ Floats<kDims> turned_back(Floats<kDims> query, const Rotation* rotations,
                                                     int positions) {
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    const Rotation turn = rotations[(int64_t{positions} * 16 + lane() % 16) * kDims + i];
    query.at[i] =
        query.at[i] * turn.cos + shuffle_xor(query.at[i], 16) * (lane() < 16 ? turn.sin : -turn.sin);
  }
  return query;
}

// `keys` is this lane's place in cell 0.
template <int kDims, class Stored>
__device__ __forceinline__ SoftmaxSums attend_to_sinks(const FinishArgs& args, const RowInfo& row,
                                                       const Stored* keys, Floats<kDims> query,
                                                       Floats<kDims>& sum) {
  const AttentionArgs& attention = args.attention;
  query = turned_back(query, attention.rotations, row.span.begin - row.sink_count);
  SoftmaxSums sums{-INFINITY, 0};
#pragma unroll 1
  for (int position = 0; position < row.sink_count; ++position) {
    const Stored* key =
        keys + attention.kv.key_offset(cell_of(attention.segments[row.segment].pages, position), 0);
    const float score = warp_dot(query, load_floats<kDims>(key)) * args.score_scale;
    const float largest = fmaxf(sums.largest, score);
    const float carried = power_of_two(sums.largest - largest);
    const float weight = power_of_two(score - largest);
    sums = {largest, fmaf(sums.total, carried, weight)};
    sum = sum * carried;
    add_weighted(sum, weight, load_floats<kDims>(key + attention.kv.value_distance()));
  }
  return sums;
}

// FP8 output needs all of a row's heads in one block.
template <class Element, int kDims>
__device__ __forceinline__ void store_head(const Matrix& out, int row, int col, const Floats<kDims>& values) {
  if (out.dtype != DType::FP8) return store_floats(out.row<Element>(row) + col, values);
  __shared__ float warps[kMaxQuantizedHeads];
  float largest = 0;
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  warps[threadIdx.x / 32] = reduce_lanes(largest, FloatMax{});
  __syncthreads();
  largest = reduce_lanes(lane() * 32U < blockDim.x ? warps[lane()] : 0, FloatMax{});
  store_floats(out.row<Float8>(row) + col, values * set_scale(out.scales + row, largest));
}

template <class Element, class Stored, int kDims, int kSplits>
__global__ void __launch_bounds__(kMaxQuantizedHeads * 32, kSplits <= 4 ? 2 : 1)
    finish_kernel(const __grid_constant__ FinishArgs args) {
  using StoredPack = Pack<Stored, kDims>;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const KvLayer& kv = attention.kv;
  const int head = static_cast<int>((blockIdx.y * blockDim.x + threadIdx.x) / 32);
  if (head >= attention.query_heads) return;
  const int row = attention.row_range.begin + static_cast<int>(blockIdx.x);
  const int col = (head * 32 + lane()) * kDims;
  const RowInfo& info = attention.rows[row];
  const int tail = settled(info.tail_count);
  const bool has_sinks = settled(info.sink_count) > 0;
  const uint32_t written = written_splits(info.span, args.parts.splits);
  const Stored* keys =
      settled(static_cast<const Stored*>(kv.data) +
              kv.key_offset(0, head / (attention.query_heads / kv.kv_heads)) + lane() * kDims);
  const int64_t my_tail_offset = settled(lane() < tail ? kv.key_offset(info.tail[lane()], 0) : 0);
  const int64_t first_part = args.parts.index(attention, row, head, 0);
  const SoftmaxSums* my_sums = settled(args.parts.sums + first_part + lane());
  const float* split_values = settled(args.parts.values + (first_part * 32 + lane()) * kDims);
  const Element* query_place = settled(attention.qkv.row<Element>(row) + col);
  await_earlier_kernels();

  // All loads first, so that they make one trip.
  const auto packed_query = Pack<Element, kDims>::load(query_place);
  SoftmaxSums mine = (written >> lane() & 1) != 0 ? *my_sums : SoftmaxSums{-INFINITY, 0};
  Floats<kDims> splits[kSplits];
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    splits[split] =
        (written >> split & 1) != 0 ? load_floats<kDims>(split_values + split * 32 * kDims) : Floats<kDims>{};
  }
  StoredPack tail_keys[kMaxStepTokens];
  StoredPack tail_values[kMaxStepTokens];
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    if (i >= tail) break;
    const Stored* key = keys + __shfl_sync(kWholeWarp, my_tail_offset, i);
    tail_keys[i] = StoredPack::load(key);
    tail_values[i] = StoredPack::load(key + kv.value_distance());
  }

  const Floats<kDims> query = packed_query.floats();
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    if (i >= tail) break;
    const float score = warp_dot(query, tail_keys[i].floats()) * args.score_scale;
    if (lane() == kTailLane + i) mine = {score, 1};
  }
  Floats<kDims> sum{};
  if (has_sinks) {
    const SoftmaxSums sinks = attend_to_sinks(args, info, keys, query, sum);
    if (lane() == kSinkLane) mine = sinks;
  }

  const float largest = reduce_lanes(mine.largest, FloatMax{});
  const float weight = mine.total == 0 ? 0 : power_of_two(mine.largest - largest);
  const float total = reduce_lanes(weight * mine.total, Sum{});
  sum = sum * __shfl_sync(kWholeWarp, weight, kSinkLane);
#pragma unroll
  for (int split = 0; split < kSplits; ++split)
    add_weighted(sum, __shfl_sync(kWholeWarp, weight, split), splits[split]);
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    if (i >= tail) break;
    add_weighted(sum, __shfl_sync(kWholeWarp, weight, kTailLane + i), tail_values[i].floats());
  }
  store_head<Element>(attention.out, row, col, sum * (total == 0 ? 0 : kv.value_scale * reciprocal(total)));
}

template <class Element, class Stored>
void launch_finish(const Queue& queue, const FinishArgs& args) {
  const AttentionArgs& attention = args.attention;
  const int warps = attention.out.dtype == DType::FP8 ? attention.query_heads : 4;
  const LaunchShape shape{dim3(attention.row_range.size(), ceil_div(attention.query_heads, warps)),
                          warps * 32};
  with_size_for<2, 4>(attention.kv.head_dim / 32, [&](auto dims) {
    with_size_for<4, 8, kMaxAttentionSplits>(args.parts.splits, [&](auto splits) {
      launch(queue, finish_kernel<Element, Stored, decltype(dims)::value, decltype(splits)::value>, shape,
             args);
    });
  });
}

}  // namespace

void finish_attention(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  const FinishArgs finish{args, parts, score_scale(args.kv)};
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    if (args.kv.dtype == DType::FP8) return launch_finish<Element, Float8>(queue, finish);
    launch_finish<Element, Element>(queue, finish);
  });
}

}  // namespace gorgon::cuda
