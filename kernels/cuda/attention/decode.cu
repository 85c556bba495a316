#include <algorithm>
#include <climits>

#include "kernels/cuda/attention/head_finisher.cuh"
#include "kernels/cuda/attention/warp_walk.cuh"

// Spans of an FP8 cache, for many sequences with few queries each. A 64-query tile would be nearly
// empty, so here positions take the tensor cores' 16-row side, and KV is widened in registers. A block serves
// one sequence and KV head, and its warps take the splits in turn. Then they finish its queries.
namespace gorgon::cuda {
namespace {

constexpr int kWarps = 4;

struct DecodeArgs {
  AttentionArgs attention;
  Splits splits;
  float score_scale;
};

// The results of each warp's latest split, in shared memory behind the tiles: [warp, query].
template <int kHeadDim>
struct SplitResults {
  static __device__ float* values(int warp, int query, int query_count) {
    return reinterpret_cast<float*>(dynamic_shared() + kWarps * staging_bytes(kHeadDim)) +
           (warp * query_count + query) * kHeadDim;
  }

  static __device__ SoftmaxSums& sums(int warp, int query) {
    __shared__ SoftmaxSums all[kWarps][kMostFinishedQueries];
    return all[warp][query];
  }
};

template <int kHeadDim>
__device__ __forceinline__ void share_split(const SoftmaxSums (&sums)[2],
                                            const float (&out)[kHeadDim / 16][4], int query_count) {
  const int warp = static_cast<int>(threadIdx.x / 32);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = 2 * fragment_pair() + side;
    const float total = over_positions(sums[side].total, Sum{});
    if (query >= query_count) continue;
    if (fragment_row() == 0) SplitResults<kHeadDim>::sums(warp, query) = {sums[side].offset, total};
    Floats<kHeadDim / 8> dims;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) dims.at[i] = out[i / 2][i % 2 * 2 + side];
    store_floats(SplitResults<kHeadDim>::values(warp, query, query_count) + fragment_row() * (kHeadDim / 8),
                 dims);
  }
}

// A query's splits so far, over the lanes of one warp.
template <int kHeadDim>
struct Merged {
  static constexpr int kDims = kHeadDim / 32;
  SoftmaxSums sums{kMasked, 0};
  Floats<kDims> values{};

  static __device__ int first_dim() { return static_cast<int>(threadIdx.x % 32) * kDims; }

  __device__ __forceinline__ void add_shared_splits(int query, int query_count) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const MergeFactors factors = merge(sums, SplitResults<kHeadDim>::sums(warp, query));
      const Floats<kDims> next =
          load_floats<kDims>(SplitResults<kHeadDim>::values(warp, query, query_count) + first_dim());
#pragma unroll
      for (int i = 0; i < kDims; ++i) values.at[i] = factors(values.at[i], next.at[i]);
    }
  }
};

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kWarps * 32, 3) decode_kernel(const __grid_constant__ DecodeArgs args) {
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const KvLayer& kv = attention.kv;
  const int kv_head = static_cast<int>(blockIdx.x);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const SegmentInfo segment = attention.segments[attention.segment_range.begin + blockIdx.y];
  const int group = attention.query_heads / kv.kv_heads;
  const int query_count = segment.rows * group;
  const auto row_of = [&](int query) { return segment.first_row + query / group; };
  const auto head_of = [&](int query) { return kv_head * group + query % group; };

  Range spans[2];
  Range visible{INT_MAX, 0};
  for (int side = 0; side < 2; ++side) {
    if (2 * fragment_pair() + side < query_count)
      spans[side] = attention.rows[row_of(2 * fragment_pair() + side)].span;
    if (spans[side].size() > 0) visible = Cover{}(visible, spans[side]);
  }
  visible = reduce_lanes<4>(visible, Cover{});

  WarpWalk<kHeadDim> walk(kv, kv_head, segment.pages, TileWalk(visible, warp, kWarps, args.splits));
  if (visible.end > segment.kv_length) await_earlier_kernels();
  walk.start();
  await_earlier_kernels();
  clear_padding(attention, segment, kv_head, kWarps * 32);

  uint32_t queries[kHeadDim / 16][2] = {};
  if (fragment_row() < query_count) {
    const Element* query =
        attention.qkv.row<Element>(row_of(fragment_row())) + head_of(fragment_row()) * kHeadDim;
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      const Floats<4> dims = load_floats<4>(query + fp8_first_dim(k));
      for (int i = 0; i < 2; ++i) queries[k][i] = pack_pair<half>(dims.at[2 * i], dims.at[2 * i + 1]);
    }
  }

  Merged<kHeadDim> merged[kMostFinishedQueries / kWarps];
  for (int split = warp; split < args.splits.count; split += kWarps) {
    SoftmaxSums sums[2] = {{kMasked, 0}, {kMasked, 0}};
    float out[kHeadDim / 16][4] = {};
    if (walk.is_at(split)) walk.attend_to_split(queries, spans, args.score_scale, sums, out);
    if (split > warp) __syncthreads();  // The round before is merged.
    share_split<kHeadDim>(sums, out, query_count);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kMostFinishedQueries / kWarps; ++i) {
      if (warp + i * kWarps < query_count) merged[i].add_shared_splits(warp + i * kWarps, query_count);
    }
  }
  static_assert(kMostFinishedQueries == 2 * kWarps);
#pragma unroll 1
  for (int query = warp; query < query_count; query += kWarps) {
    const Merged<kHeadDim> span = query == warp ? merged[0] : merged[1];
    finish_query<Element, Float8>(attention, args.score_scale, row_of(query), head_of(query), kv_head,
                                  span.sums, span.values);
  }
}

}  // namespace

bool is_fp8_batch(const Queue& queue, const AttentionArgs& args) {
  return args.kv.dtype == DType::FP8 && args.segment_range.size() * args.kv.kv_heads >= queue.multiprocessors;
}

void attend_to_fp8_batch(const Queue& queue, const AttentionArgs& args, Splits splits) {
  const LaunchShape shape{
      dim3(args.kv.kv_heads, args.segment_range.size()), kWarps * 32,
      kWarps * (staging_bytes(args.kv.head_dim) + sizeof(float) * most_queries(args) * args.kv.head_dim)};
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<64, 128>(args.kv.head_dim, [&](auto head_dim) {
      launch(queue, decode_kernel<Element, head_dim()>, shape, {args, splits, score_scale(args)});
    });
  });
}

}  // namespace gorgon::cuda
