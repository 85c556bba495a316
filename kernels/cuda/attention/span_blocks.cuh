#pragma once

#include <algorithm>

#include "kernels/cuda/attention/online_softmax.cuh"

// How the span kernels deal queries out to blocks. A block's queries are rows of one segment times the heads
// that share one KV head.
namespace gorgon::cuda {

inline constexpr int kWarpgroupQueries = 64;

struct Blocking {
  int group;
  int warpgroups;
  int blocks_per_segment;
  int blocks;           // For each KV head and split.
  bool paired = false;  // Neighbouring blocks share each tile's trip from L2.
};

inline Blocking blocking_for(const AttentionArgs& args, int warpgroups) {
  const int group = args.query_heads / args.kv.kv_heads;
  const int block_queries = warpgroups * kWarpgroupQueries;
  const int per_segment = ceil_div(args.longest_segment * group, block_queries);
  const int even = per_segment * args.segment_range.size();
  const int searched = args.row_range.size() * group / block_queries + args.segment_range.size();
  return {group, warpgroups, even <= searched ? per_segment : 0, std::min(even, searched)};
}

// One of a thread's two queries.
struct Query {
  int row = -1;  // In the step. -1: past the segment's end.
  int head = 0;
};

struct BlockPlace {
  SegmentInfo segment;
  int first_query;
};

template <class Args>
__device__ BlockPlace place_block(const Args& args, int block_queries) {
  const AttentionArgs& attention = args.attention;
  const SegmentInfo* segments = attention.segments + attention.segment_range.begin;
  // Late rows of a prompt have the most to do, so they start first.
  const int block = static_cast<int>(gridDim.y - 1 - blockIdx.y);
  if (args.blocks_per_segment > 0) {
    // So do the oldest sequences of a batch.
    return {segments[attention.segment_range.size() - 1 - block / args.blocks_per_segment],
            block % args.blocks_per_segment * block_queries};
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

// What any thread's queries see. It is a block-wide barrier.
template <int kThreads>
__device__ __forceinline__ Range seen_by_block(Range mine) {
  __shared__ int2 warps[kThreads / 32];
  const auto cover = [](int2 ends) {
    return int2{__reduce_min_sync(kWholeWarp, ends.x), __reduce_max_sync(kWholeWarp, ends.y)};
  };
  const int2 own = cover({mine.begin, mine.end});
  if (threadIdx.x % 32 == 0 && threadIdx.x < kThreads) warps[threadIdx.x / 32] = own;
  __syncthreads();
  const int2 all = cover(warps[threadIdx.x % (kThreads / 32)]);
  return {all.x, all.y};
}

}  // namespace gorgon::cuda
