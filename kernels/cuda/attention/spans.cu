#include <algorithm>
#include <climits>
#include <cmath>

#include "kernels/cuda/attention/kv_tiles.cuh"

// Flash attention over each row's span. A block's queries are rows of one segment times the heads
// that share one KV head, so a whole tree reads its context about once.
namespace gorgon::cuda {
namespace {

constexpr int kWarpgroupQueries = 64;
constexpr float kMasked = -INFINITY;
constexpr int kPrefetchBytes = 256;
constexpr int kPrefetchRounds = 6;  // About half of L2.

struct SpanArgs {
  AttentionArgs attention;
  AttentionParts parts;
  int group;               // Query heads for each KV head.
  int blocks_per_segment;  // 0: segments differ too much in length, and blocks search for theirs.
  float score_scale;       // To units of log2.
  int prefetch_share;      // Bytes of the next weight for each thread of a first warpgroup.
};

// One of a thread's two queries.
struct Query {
  int row = -1;  // In the step. -1: past the segment's end.
  int head = 0;
  Range span{0, INT_MAX};
  SoftmaxSums sums{kMasked, 0};
};

struct BlockPlace {
  SegmentInfo segment;
  int first_query;
};

__device__ BlockPlace place_block(const SpanArgs& args, int block_queries) {
  const AttentionArgs& attention = args.attention;
  const SegmentInfo* segments = attention.segments + attention.segment_range.begin;
  // Late rows of a prompt have the most to do, so they start first.
  const int block = static_cast<int>(gridDim.y - 1 - blockIdx.y);
  if (args.blocks_per_segment > 0) {
    return {segments[block / args.blocks_per_segment], block % args.blocks_per_segment * block_queries};
  }
  // Every segment gets one block more than its rows round down to.
  const auto first_block = [&](int index) {
    return (segments[index].first_row - attention.row_range.begin) * args.group / block_queries + index;
  };
  int low = 0;
  for (int high = attention.segment_range.size(); high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_block(middle) <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return {segments[low], (block - first_block(low)) * block_queries};
}

template <class Element, int kHeadDim>
__device__ __forceinline__ void load_queries(const Matrix& qkv, const Query (&queries)[2],
                                             Fragment (&fragments)[kHeadDim / 16]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Query& query = queries[side];
    const uint32_t* pairs =
        qkv.row<uint32_t>(max(query.row, 0)) + query.head * kHeadDim / 2 + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i)
      fragments[i / 2][i % 2 * 2 + side] = query.row < 0 ? 0 : pairs[4 * i];
  }
  // An FP8 cache is widened to FP16, whatever the model's type.
  if (std::is_same_v<Element, half> && qkv.dtype == DType::BF16) {
    for (Fragment& fragment : fragments) {
      for (uint32_t& pair : fragment) {
        pair = pack_pair<half>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U));
      }
    }
  }
}

// As a tree, whose branches do not wait for each other.
template <int kCount, int kFirst = 0, class ValueAt, class Combine>
__device__ __forceinline__ float combine_in_pairs(ValueAt value_at, Combine combine) {
  if constexpr (kCount == 1) {
    return value_at(kFirst);
  } else {
    return combine(combine_in_pairs<kCount / 2, kFirst>(value_at, combine),
                   combine_in_pairs<kCount / 2, kFirst + kCount / 2>(value_at, combine));
  }
}

// Turns one query's scores into weights, and returns the factor for what was summed before. For a tile
// that the query cannot see, they are exactly 0 and 1, so its neighbours' spans leave no trace.
template <int kSide>
__device__ __forceinline__ float softmax_step(Query& query, Accumulators& scores, int start, float scale) {
  const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * kSide + i % 2]; };
  if (start < query.span.begin || start + kAttentionTile > query.span.end) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (!query.span.contains(start + i / 2 * 8 + static_cast<int>(threadIdx.x) % 4 * 2 + i % 2))
        score(i) = kMasked;
    }
  }
  float largest = combine_in_pairs<16>(score, FloatMax{});
  largest = fmaxf(query.sums.largest, reduce_lanes<4>(largest, FloatMax{}) * scale);
  const float offset = largest == kMasked ? 0 : largest;
  const float carried = power_of_two(query.sums.largest - offset);

#pragma unroll
  for (int i = 0; i < 16; ++i) score(i) = power_of_two(fmaf(score(i), scale, -offset));
  query.sums = {largest, fmaf(query.sums.total, carried, combine_in_pairs<16>(score, Sum{}))};
  return carried;
}

template <int kSide, int kPanels>
__device__ __forceinline__ void write_result(const SpanArgs& args, const Query& query, int split,
                                             const Accumulators (&out)[kPanels]) {
  const float total = reduce_lanes<4>(query.sums.total, Sum{});
  if (query.row < 0) return;
  const AttentionArgs& attention = args.attention;
  const int first_dim = static_cast<int>(threadIdx.x) % 4 * 2;
  const auto write = [&](auto* target, float factor) {
#pragma unroll
    for (int i = 0; i < 8 * kPanels; ++i) {
      const float* pair = &out[i / 8][i % 8 * 4 + 2 * kSide];
      store_floats<2>(target + first_dim + 8 * i, {{pair[0] * factor, pair[1] * factor}});
    }
  };
  constexpr int kHeadDim = kPanels * kPanelDims;
  if (args.parts.values != nullptr) {
    const int64_t part = args.parts.index(attention, query.row, query.head, split);
    if (first_dim == 0) args.parts.sums[part] = {query.sums.largest, total};
    write(args.parts.values + part * kHeadDim, 1);
  } else if (attention.out.dtype == DType::BF16) {
    write(attention.out.row<BFloat16>(query.row) + query.head * kHeadDim,
          attention.kv.value_scale * reciprocal(total));
  } else {
    write(attention.out.row<half>(query.row) + query.head * kHeadDim,
          attention.kv.value_scale * reciprocal(total));
  }
}

// A wide tree keeps the tensor cores busy and memory idle, and leaves the next product no room to start
// beside it. So each tile brings an evenly spread part of that product's weight into L2.
__device__ __forceinline__ void prefetch_next_weight(const SpanArgs& args, int round) {
  if (threadIdx.x >= kWarpgroup || round >= kPrefetchRounds ||
      (round + 1) * kPrefetchBytes > args.prefetch_share)
    return;
  const uint32_t thread = (blockIdx.y * gridDim.x + blockIdx.x) * kWarpgroup + threadIdx.x;
  const std::byte* piece =
      args.attention.next_weight.row(0) + size_t{thread} * args.prefetch_share + round * kPrefetchBytes;
#pragma unroll
  for (int offset = 0; offset < kPrefetchBytes; offset += 64)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(piece + offset));
}

template <class Element, int kHeadDim, int kWarpgroups, bool kFp8>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroup, kWarpgroups == 1 ? 3 : 1)
    span_kernel(const __grid_constant__ SpanArgs args) {
  constexpr int kThreads = kWarpgroups * kWarpgroup;
  using Tiles = KvTiles<kHeadDim, kThreads, kFp8>;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const int splits = args.parts.splits;
  const int split = static_cast<int>(blockIdx.x) % splits;
  const int kv_head = static_cast<int>(blockIdx.x) / splits;
  const BlockPlace place = place_block(args, kWarpgroups * kWarpgroupQueries);

  Query queries[2];
  Range visible{INT_MAX, 0};

  const int warp_first = place.first_query + static_cast<int>(threadIdx.x) / 32 * 16;
  const int query_count = place.segment.rows * args.group;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int index = warp_first + static_cast<int>(threadIdx.x) % 32 / 4 + 8 * side;
    if (index >= query_count) continue;
    const int row = place.segment.first_row + index / args.group;
    queries[side] = {row, kv_head * args.group + index % args.group, attention.rows[row].span};
    if (queries[side].span.size() > 0) visible = Cover{}(visible, queries[side].span);
  }
  visible = BlockTeam<kThreads>::reduce(visible, Cover{});
  const int first_tile = first_tile_of(visible, split, splits);
  if (first_tile * kAttentionTile >= visible.end) {
    if (blockIdx.x == 0 && blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  Tiles tiles(attention.kv, kv_head, place.segment.pages, visible, first_tile, splits);
  if (visible.end > place.segment.kv_length) await_earlier_kernels();
  tiles.start();
  await_earlier_kernels();
  Fragment query_fragments[kHeadDim / 16];
  load_queries<Element, kHeadDim>(attention.qkv, queries, query_fragments);

  Accumulators out[kHeadDim / kPanelDims] = {};
  Fragment weights[4] = {};
  // The second warpgroup puts off its values by a tile. One's softmax then runs under the other's products.
  const bool staggered = __shfl_sync(kWholeWarp, threadIdx.x, 0) >= kWarpgroup && kWarpgroups > 1;
  uint32_t values = 0;
  for (int start = first_tile * kAttentionTile; start < visible.end; start += splits * kAttentionTile) {
    const uint32_t keys = tiles.take();
    if (kWarpgroups > 1) prefetch_next_weight(args, tiles.finished());
    if (staggered && values != 0) multiply_values<Element>(out, weights, values);
    Accumulators scores;
    multiply_keys<Element>(scores, query_fragments, keys, [&] { tiles.request(); });
    // In plain decoding most of a block holds no query. Those scores are zeros, and can stay so.
    float carried[2] = {1, 1};
    if (warp_first + 8 < query_count) {
      carried[0] = softmax_step<0>(queries[0], scores, start, args.score_scale);
      carried[1] = softmax_step<1>(queries[1], scores, start, args.score_scale);
    } else if (warp_first < query_count) {
      carried[0] = softmax_step<0>(queries[0], scores, start, args.score_scale);
    }
    if (values != 0 && __any_sync(kWholeWarp, carried[0] != 1 || carried[1] != 1)) {
      for (Accumulators& panel : out) {
#pragma unroll
        for (int i = 0; i < 32; ++i) panel[i] *= carried[i / 2 % 2];
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) weights[i / 4][i % 4] = pack_pair<Element>(scores[2 * i], scores[2 * i + 1]);
    values = keys + Tiles::kWideBytes;
    if (!staggered) multiply_values<Element>(out, weights, values);
  }
  if (staggered) multiply_values<Element>(out, weights, values);
  if (kWarpgroups > 1) prefetch_next_weight(args, tiles.finished());
  write_result<0>(args, queries[0], split, out);
  write_result<1>(args, queries[1], split, out);
  if (kWarpgroups > 1) prefetch_next_weight(args, tiles.finished() + 1);
}

struct Blocking {
  int group;
  int warpgroups;
  int blocks_per_segment;
  int blocks;  // For each KV head and split.
};

Blocking choose_blocking(const Queue& queue, const AttentionArgs& args) {
  const int group = args.query_heads / args.kv.kv_heads;
  // Two warpgroups halve the KV traffic from L2, which otherwise bounds long prompts and wide trees.
  // But they also halve the blocks, of which a small step has too few.
  const bool fills_device = args.row_range.size() * args.query_heads >= 16 * kWarpgroupQueries;
  // Some cards before Hopper have too little shared memory.
  const bool fits = queue.shared_bytes > KvTiles<128, 2 * kWarpgroup, false>::kSharedBytes;
  const int warpgroups = fills_device && fits && args.longest_segment * group > kWarpgroupQueries ? 2 : 1;
  const int block_queries = warpgroups * kWarpgroupQueries;
  const int per_segment = ceil_div(args.longest_segment * group, block_queries);
  const int even = per_segment * args.segment_range.size();
  const int searched = args.row_range.size() * group / block_queries + args.segment_range.size();
  return {group, warpgroups, even <= searched ? per_segment : 0, std::min(even, searched)};
}

template <class Element, bool kFp8>
void launch_spans(const Queue& queue, const SpanArgs& args, const Blocking& blocking) {
  const dim3 blocks(args.attention.kv.kv_heads * args.parts.splits, blocking.blocks);
  with_size_for<64, 128>(args.attention.kv.head_dim, [&](auto head_dim) {
    with_size_for<1, 2>(blocking.warpgroups, [&](auto warpgroups) {
      constexpr int kHeadDim = decltype(head_dim)::value;
      constexpr int kWarpgroups = decltype(warpgroups)::value;
      constexpr int kThreads = kWarpgroups * kWarpgroup;
      launch(queue, span_kernel<Element, kHeadDim, kWarpgroups, kFp8>,
             {blocks, kThreads, KvTiles<kHeadDim, kThreads, kFp8>::kSharedBytes}, args);
    });
  });
}

}  // namespace

int attention_splits(const Queue& queue, const AttentionArgs& args) {
  const Blocking blocking = choose_blocking(queue, args);
  const int room = queue.multiprocessors * (blocking.warpgroups == 1 ? 3 : 1);
  return std::clamp(room / (blocking.blocks * args.kv.kv_heads), 1, kMaxAttentionSplits);
}

void attend_to_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  const Blocking blocking = choose_blocking(queue, args);
  const size_t threads = size_t{kWarpgroup} * args.kv.kv_heads * parts.splits * blocking.blocks;
  const size_t streamed =
      args.qkv.rows <= kStreamedRows ? args.next_weight.rows * args.next_weight.row_bytes() : 0;
  const SpanArgs span_args{args,
                           parts,
                           blocking.group,
                           blocking.blocks_per_segment,
                           score_scale(args.kv),
                           static_cast<int>(streamed / threads / kPrefetchBytes) * kPrefetchBytes};
  if (args.kv.dtype == DType::FP8) return launch_spans<half, true>(queue, span_args, blocking);
  with_16_bit_type(args.kv.dtype,
                   [&]<class Element>(Element) { launch_spans<Element, false>(queue, span_args, blocking); });
}

}  // namespace gorgon::cuda
