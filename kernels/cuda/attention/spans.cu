#include <algorithm>
#include <climits>
#include <cmath>

#include "kernels/cuda/attention/copied_tiles.cuh"
#include "kernels/cuda/attention/head_finisher.cuh"
#include "kernels/cuda/attention/mapped_tiles.cuh"
#include "kernels/cuda/attention/query_fragments.cuh"
#include "kernels/cuda/attention/span_blocks.cuh"
#include "kernels/cuda/attention/tile_loop.cuh"
#include "kernels/cuda/products/weight_prefetch.cuh"
#include "kernels/cuda/tensor_map.h"

// Flash attention over each row's span. A whole tree reads its context about once.
namespace gorgon::cuda {
namespace {

constexpr int kPrefetchedBytes = 28 << 20;

struct SpanArgs {
  CUtensorMap kv_map;
  CUtensorMap half_page_map;  // For Form::Finishing, which the memory binds.
  int stages;                 // Of MappedTiles. 0: the tiles are copied.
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

// The special forms need MappedTiles.
enum class Form { Plain, Paired, Rotating, Finishing };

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

// The block's few queries are all in its first warp. Each goes to a warp of its own, to be finished.
template <class Element, int kHeadDim>
__device__ __forceinline__ void finish_queries(const SpanArgs& args, const SegmentInfo& segment, int kv_head,
                                               SoftmaxSums my_sums, const float (&merged)[kHeadDim / 2]) {
  __shared__ __align__(16) float values[kMostFinishedQueries][kHeadDim + 8];  // Padded over the banks.
  __shared__ SoftmaxSums sums[kMostFinishedQueries];
  if (threadIdx.x < 32) {
    if (lane() % 4 == 0) sums[lane() / 4] = my_sums;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i)
      store_floats<2>(&values[lane() / 4][8 * i + lane() % 4 * 2], {{merged[4 * i], merged[4 * i + 1]}});
  }
  asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroup) : "memory");
#pragma unroll 1
  for (auto query = static_cast<int>(threadIdx.x / 32); query < segment.rows * args.group;
       query += kWarpgroup / 32) {
    finish_query<Element, Element>(args.attention, args.score_scale, segment.first_row + query / args.group,
                                   kv_head * args.group + query % args.group, kv_head, sums[query],
                                   load_floats<kHeadDim / 32>(&values[query][lane() * (kHeadDim / 32)]));
  }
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
  if (walk.done() && kForm != Form::Finishing) {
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
    if constexpr (kForm == Form::Finishing) clear_padding(attention, place.segment, kv_head, kThreads);
    float merged[kHeadDim / 2] = {};
    if (!walk.done())
      attend_to_tiles<kWarpgroups, Element>(args.score_scale, tiles, walk, fragments, sides, rows, merged);
    if constexpr (kForm == Form::Finishing) {
      finish_queries<Element, kHeadDim>(args, place.segment, kv_head, rows.merged_sums[0], merged);
    } else {
      write_parts(args, queries, part, rows, merged);
    }
  };
  const bool reads_new_kv = visible.end > place.segment.kv_length;
#if GORGON_WGMMA
  if constexpr (!kFp8) {
    MappedTiles<kHeadDim, kThreads, kPaired> tiles(args.stages);
    if constexpr (kPaired) meet_cluster();
    if (uniform(threadIdx.x) >= kThreads) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
      if (reads_new_kv) await_earlier_kernels();
      if (threadIdx.x % 32 != 0 || walk.done()) return;
      tiles.fetch(args.kv_map, kForm == Form::Finishing ? &args.half_page_map : nullptr,
                  attention.kv.kv_heads, kv_head, place.segment.pages, walk);
      const int warp = static_cast<int>((blockIdx.y * gridDim.x + blockIdx.x) * 4 + threadIdx.x / 32 % 4);
      args.prefetch.run(warp, static_cast<int>(gridDim.y * gridDim.x * 4));
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWarpgroups == 1 ? 232 : 240));
      attend(tiles);
      if constexpr (kPaired) meet_cluster();  // The other block signals this one's barriers to the end.
    }
  } else
#endif
      if constexpr (kForm == Form::Plain) {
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
void launch_spans(const Queue& queue, const SpanArgs& args, const Blocking& blocking, bool finishes) {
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
        if (finishes)
          return launch(queue, span_kernel<Element, kHeadDim, kWarpgroups, kFp8, Form::Finishing>, shape,
                        args);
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

void run_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
               const Matrix& next_weight, const RotateArgs& rotation, bool finishes) {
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
  const int panels = args.kv.head_dim / kPanelDims;
  const SpanArgs span_args{mapped ? map_row_groups(vectors, kPageTokens, panels) : CUtensorMap{},
                           finishes ? map_row_groups(vectors, kPageTokens / 2, panels) : CUtensorMap{},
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
  if (args.kv.dtype == DType::FP8) return launch_spans<half, true>(queue, span_args, blocking, finishes);
  with_16_bit_type(args.kv.dtype, [&]<class Element>(Element) {
    launch_spans<Element, false>(queue, span_args, blocking, finishes);
  });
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
  // Many more blocks cannot start early, and would lose the time that a kernel before them gives.
  const int blocks = (blocking.blocks + rotating_blocks(rotation, parts)) * args.kv.kv_heads * parts.count;
  return is_able && parts.count > 1 && blocks <= queue.multiprocessors * 5 / 4;
}

void attend_to_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
                     const Matrix& next_weight, const RotateArgs& rotation) {
  run_spans(queue, args, parts, next_weight, rotation, false);
}

bool is_16_bit_batch(const Queue& queue, const AttentionArgs& args) {
  // Where all blocks run at once, none could finish under another's loads.
  return queue.hopper && args.kv.dtype != DType::FP8 &&
         args.segment_range.size() * args.kv.kv_heads > 2 * queue.multiprocessors;
}

void attend_to_16_bit_batch(const Queue& queue, const AttentionArgs& args, Splits splits) {
  run_spans(queue, args, {.splits = splits}, {}, {}, true);
}

}  // namespace gorgon::cuda
