#include <algorithm>
#include <climits>
#include <cmath>

#include "kernels/cuda/attention/copied_tiles.cuh"
#include "kernels/cuda/attention/mapped_tiles.cuh"
#include "kernels/cuda/attention/query_fragments.cuh"
#include "kernels/cuda/attention/query_rows.cuh"
#include "kernels/cuda/attention/span_blocks.cuh"
#include "kernels/cuda/products/weight_prefetch.cuh"
#include "kernels/cuda/tensor_map.h"

// Flash attention over each row's span. A whole tree reads its context about once.
namespace gorgon::cuda {
namespace {

constexpr int kPrefetchedBytes = 16 << 20;

struct SpanArgs {
  CUtensorMap kv_map;
  int stages;  // Of MappedTiles. 0: the tiles are copied.
  AttentionArgs attention;
  AttentionParts parts;
  int group;               // Query heads for each KV head.
  int blocks_per_segment;  // 0: segments differ too much in length, and blocks search for theirs.
  float score_scale;       // To units of log2.
  WeightPrefetch prefetch;
  RotateArgs rotation;  // For Form::Rotating, the work of the blocks whose y is below `rotating_blocks`.
  unsigned rotating_blocks;
  Matrix rotated_queries;
};

// Both special forms need MappedTiles.
enum class Form { Plain, Paired, Rotating };

template <int kHeadDim>
__device__ __forceinline__ void write_parts(const SpanArgs& args, const Query (&queries)[2], int part,
                                            const QueryRows<kHeadDim>& rows,
                                            const float (&merged)[kHeadDim / 2]) {
  const int first_dim = static_cast<int>(threadIdx.x) % 4 * 2;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (queries[side].row < 0) continue;
    const int64_t index = args.parts.index(args.attention, queries[side].row, queries[side].head, part);
    if (first_dim == 0) args.parts.sums[index] = rows.merged_sums[side];
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const float* pair = merged + 4 * i + 2 * side;
      store_floats<2>(args.parts.values + index * kHeadDim + first_dim + 8 * i, {{pair[0], pair[1]}});
    }
  }
}

// Each round starts one tile's scores and the tile before's values. All else but the softmax happens while
// they run, and the softmax under another warpgroup's products. `sides` is how many of a thread's queries
// exist somewhere in its warp.
template <int kWarpgroups, class Element, int kHeadDim, class Tiles>
__device__ __forceinline__ void attend_to_tiles(const SpanArgs& args, Tiles& tiles, TileWalk walk,
                                                const Fragment (&queries)[kHeadDim / 16], int sides,
                                                QueryRows<kHeadDim>& rows, float (&merged)[kHeadDim / 2]) {
  Scores scores = {};
  Fragment weights[4] = {};
  float sums[kHeadDim / 2] = {};  // Of the split at hand.
  const Range common = rows.common_span();
  int split = 0;
  int start = 0;
  bool masks = false;
  bool accumulates = false;
  const auto look_ahead = [&] {
    start = walk.start();
    masks = start < common.begin || start + kAttentionTile > common.end;
    split = walk.split();
    walk.advance();
    tiles.request(!walk.done());
  };
  // In plain decoding most of a block holds no query. Those weights are zeros, and can stay so.
  const auto for_sides = [&](auto body) {
    if (kWarpgroups > 1 || sides == 2) return body(Constant<2>{});
    return sides == 0 || body(Constant<1>{});
  };
  const auto weigh = [&] {
    for_sides([&](auto count) {
      rows.template weigh_tile<count()>(scores, start, masks, args.score_scale);
      if (accumulates) rows.rescale(sums);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights[i / 4][i % 4] = pack_pair<Element>(scores[2 * i], scores[2 * i + 1]);
      return true;
    });
  };
  multiply_keys<Element>(scores, queries, tiles.first_keys());
  look_ahead();
  await_tile_products(scores);
  tiles.release_keys();
  weigh();

  while (!walk.done()) {
    settle_operands(sums, weights);
    const uint32_t values = tiles.values();
    if constexpr (Tiles::kKeepsValues) {
      multiply_keys<Element>(scores, queries, tiles.keys());
      multiply_values<Element>(sums, weights, values, accumulates);
    } else {
      multiply_values<Element>(sums, weights, values, accumulates);
      await_tile_products(sums);
      multiply_keys<Element>(scores, queries, tiles.keys());
    }
    accumulates = walk.split() == split;
    look_ahead();
    const auto end_round = [&] {
      await_tile_products(scores);
      pin(sums);
      tiles.release_values();
      tiles.release_keys();
    };
    const auto weigh_usual = [&](auto count) {
      return rows.template weigh_usual_tile<Element, count()>(scores, weights, args.score_scale);
    };
    if (accumulates) {
      end_round();
      if (!masks && for_sides(weigh_usual)) continue;
    } else {
      rows.end_split();
      end_round();
      rows.merge_split(merged, sums);
    }
    weigh();
  }
  settle_operands(sums, weights);
  multiply_values<Element>(sums, weights, tiles.values(), accumulates);
  rows.end_split();
  await_tile_products(sums);
  rows.merge_split(merged, sums);
}

template <class Element, int kHeadDim, int kWarpgroups, bool kFp8, Form kForm = Form::Plain>
__global__ void __launch_bounds__((kWarpgroups + (GORGON_WGMMA && !kFp8)) * kWarpgroup,
                                  kWarpgroups == 1 ? 2 : 1)
    span_kernel(const __grid_constant__ SpanArgs args) {
  constexpr int kThreads = kWarpgroups * kWarpgroup;
  constexpr bool kPaired = kForm == Form::Paired;
  release_next_kernel();
  if (kForm == Form::Rotating && blockIdx.y < args.rotating_blocks) {
    const auto thread = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x);
    return rotate_slice<Element, kHeadDim>(args.rotation, args.rotated_queries, thread);
  }
#if GORGON_WGMMA
  if constexpr (!kFp8) {
    if (threadIdx.x == kThreads) prefetch_map(args.kv_map);
    MappedTiles<kHeadDim, kThreads, kPaired>::init_signals();
  }
#endif
  const AttentionArgs& attention = args.attention;
  const int part = static_cast<int>(blockIdx.x) % args.parts.count;
  const int kv_head = static_cast<int>(blockIdx.x) / args.parts.count;
  const BlockPlace place = place_block(args, kWarpgroups * kWarpgroupQueries);
  const int warp_first = place.first_query + static_cast<int>(threadIdx.x) / 32 * 16;
  const int query_count = place.segment.rows * args.group;
  const int my_first = warp_first + static_cast<int>(threadIdx.x) % 32 / 4;
  const auto query_at = [&](int index) {
    if (index >= query_count || threadIdx.x >= kThreads) return Query{};
    return Query{place.segment.first_row + index / args.group, kv_head * args.group + index % args.group};
  };

  QueryRows<kHeadDim> rows;
  const Query queries[2] = {query_at(my_first), query_at(my_first + 8)};
  Range visible{INT_MAX, 0};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (queries[side].row < 0) continue;
    rows.spans[side] = attention.rows[queries[side].row].span;
    if (rows.spans[side].size() > 0) visible = Cover{}(visible, rows.spans[side]);
  }
  for (int side = 0; kPaired && side < 2; ++side) {
    const int row = query_at((my_first + 8 * side) ^ kWarpgroups * kWarpgroupQueries).row;
    if (row >= 0 && attention.rows[row].span.size() > 0) visible = Cover{}(visible, attention.rows[row].span);
  }
  visible = seen_by_block<kThreads>(visible);
  const TileWalk walk(visible, part, args.parts.count, args.parts.splits);
  if (walk.done()) {
    if (blockIdx.x == 0 && blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  const auto attend = [&](auto& tiles) {
    const int sides = __shfl_sync(kWholeWarp,
                                  warp_first + 8 < query_count ? 2
                                  : warp_first < query_count   ? 1
                                                               : 0,
                                  0);
    [[maybe_unused]] QueryTurns<Element, kHeadDim> turns;
    if constexpr (kForm == Form::Rotating) turns.load(args.rotation, queries, sides);
    await_earlier_kernels();
    Fragment fragments[kHeadDim / 16];
    load_queries<Element, kHeadDim, kFp8>(attention.qkv, queries, fragments);
    if constexpr (kForm == Form::Rotating) turns.apply(fragments, sides);
    float merged[kHeadDim / 2] = {};
    attend_to_tiles<kWarpgroups, Element>(args, tiles, walk, fragments, sides, rows, merged);
    write_parts(args, queries, part, rows, merged);
  };
  const bool reads_new_kv = visible.end > place.segment.kv_length;
#if GORGON_WGMMA
  if constexpr (!kFp8) {
    MappedTiles<kHeadDim, kThreads, kPaired> tiles(args.stages);
    if constexpr (kPaired) meet_cluster();
    if (__shfl_sync(kWholeWarp, threadIdx.x, 0) >= kThreads) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (reads_new_kv) await_earlier_kernels();
      if (threadIdx.x % 32 != 0) return;
      tiles.fetch(args.kv_map, attention.kv.kv_heads, kv_head, place.segment.pages, walk);
      const int warp = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) * 4 + threadIdx.x / 32 % 4);
      args.prefetch.run(warp, static_cast<int>(gridDim.y * gridDim.x * 4));
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 1 ? 232 : 240));
      attend(tiles);
      if constexpr (kPaired) meet_cluster();  // The other block signals this one's barriers to the end.
    }
  } else
#endif
  {
    CopiedTiles<kHeadDim, kThreads, kFp8> tiles(attention.kv, kv_head, place.segment.pages, walk);
    if (reads_new_kv) await_earlier_kernels();
    tiles.start();
    attend(tiles);
  }
}

Blocking choose_blocking(const Queue& queue, const AttentionArgs& args) {
  const int group = args.query_heads / args.kv.kv_heads;
  // Two warpgroups halve the KV traffic from L2, which otherwise bounds long prompts and wide trees.
  // But they also halve the blocks, and take all registers, so they cannot start beside the kernel before.
  const int lone_blocks =
      args.row_range.size() * args.query_heads / kWarpgroupQueries * fixed_splits(args.query_heads).count;
  const bool fills_device = lone_blocks > queue.multiprocessors * 5 / 4;
  // Some cards before Hopper have too little shared memory.
  const bool fits = queue.shared_bytes > CopiedTiles<128, 2 * kWarpgroup, false>::kSharedBytes;
  const int warpgroups = fills_device && fits && args.longest_segment * group > kWarpgroupQueries ? 2 : 1;
  return blocking_for(args, warpgroups);
}

template <class Element, bool kFp8>
void launch_spans(const Queue& queue, const SpanArgs& args, const Blocking& blocking) {
  const dim3 blocks(args.attention.kv.kv_heads * args.parts.count, args.rotating_blocks + blocking.blocks);
  with_size_for<64, 128>(args.attention.kv.head_dim, [&](auto head_dim) {
    with_size_for<1, 2>(blocking.warpgroups, [&](auto warpgroups) {
      constexpr int kHeadDim = decltype(head_dim)::value;
      constexpr int kWarpgroups = decltype(warpgroups)::value;
      constexpr int kThreads = kWarpgroups * kWarpgroup;
      const size_t shared_bytes = args.stages > 0 ? mapped_tiles_bytes(kHeadDim, args.stages)
                                                  : CopiedTiles<kHeadDim, kThreads, kFp8>::kSharedBytes;
      LaunchShape shape{blocks, kThreads + (args.stages > 0 ? kWarpgroup : 0), shared_bytes};
      if constexpr (kWarpgroups > 1 && !kFp8) {
        if (blocking.paired) {
          shape.cluster.y = 2;
          return launch(queue, span_kernel<Element, kHeadDim, kWarpgroups, kFp8, Form::Paired>, shape, args);
        }
      } else if constexpr (!kFp8) {
        if (args.rotating_blocks > 0)
          return launch(queue, span_kernel<Element, kHeadDim, kWarpgroups, kFp8, Form::Rotating>, shape,
                        args);
      }
      launch(queue, span_kernel<Element, kHeadDim, kWarpgroups, kFp8>, shape, args);
    });
  });
}

// Two lone warpgroups share a multiprocessor. In a small step, so does the next product.
int kv_stages(const Blocking& blocking, const AttentionParts& parts, int head_dim) {
  const int wide_stages = blocking.warpgroups > 1 ? (parts.count > 1 ? 3 : 5) : parts.count > 1 ? 2 : 3;
  return std::min(wide_stages * 128 / head_dim, kMaxKvStages);
}

// For each KV head and part.
int rotating_blocks(const RotateArgs& rotation, const AttentionParts& parts) {
  if (rotation.qkv.rows == 0) return 0;
  return ceil_div(rotating_threads(rotation), rotation.kv.kv_heads * parts.count * 2 * kWarpgroup);
}

}  // namespace

int span_blocks(const Queue& queue, const AttentionArgs& args) {
  return choose_blocking(queue, args).blocks * args.kv.kv_heads;
}

bool spans_should_rotate(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
                         const RotateArgs& rotation) {
  const Blocking blocking = choose_blocking(queue, args);
  const bool is_able = queue.hopper && args.kv.dtype != DType::FP8 && blocking.warpgroups == 1 &&
                       rotation.bias == nullptr && rotation.query_norm == nullptr;
  // More blocks cannot start early, and would lose the time that a kernel before them gives.
  const int blocks = (blocking.blocks + rotating_blocks(rotation, parts)) * args.kv.kv_heads * parts.count;
  return is_able && parts.count > 1 && blocks <= queue.multiprocessors;
}

void attend_to_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
                     const Matrix& next_weight, const RotateArgs& rotation) {
  Blocking blocking = choose_blocking(queue, args);
  // Such blocks leave the next product no room to fetch its own weights.
  const bool prefetches = parts.count > 1 && blocking.warpgroups > 1;
  const bool mapped = queue.hopper && args.kv.dtype != DType::FP8;
  // A long prompt holds the card at its power limit, and reading L2 takes a good part of that power.
  blocking.paired = mapped && blocking.warpgroups > 1 && parts.count == 1 && blocking.blocks_per_segment >= 8;
  if (blocking.paired) {
    blocking.blocks_per_segment = round_up(blocking.blocks_per_segment, 2);
    blocking.blocks = blocking.blocks_per_segment * args.segment_range.size();
  }
  // Every key and value is a row. Page ids are in range, so the count need not be known.
  const Matrix vectors{args.kv.data, args.kv.dtype, INT_MAX, args.kv.head_dim, args.kv.head_dim};
  const SpanArgs span_args{
      mapped ? map_row_groups(vectors, kPageTokens, args.kv.head_dim / kPanelDims) : CUtensorMap{},
      mapped ? kv_stages(blocking, parts, args.kv.head_dim) : 0,
      args,
      parts,
      blocking.group,
      blocking.blocks_per_segment,
      score_scale(args),
      WeightPrefetch(prefetches ? next_weight : Matrix{}, kPrefetchedBytes),
      rotation,
      static_cast<unsigned>(rotating_blocks(rotation, parts)),
      wide_output(args)};
  if (args.kv.dtype == DType::FP8) return launch_spans<half, true>(queue, span_args, blocking);
  with_16_bit_type(args.kv.dtype,
                   [&]<class Element>(Element) { launch_spans<Element, false>(queue, span_args, blocking); });
}

}  // namespace gorgon::cuda
