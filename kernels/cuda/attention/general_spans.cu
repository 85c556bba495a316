#include <climits>

#include "kernels/cuda/attention/query_rows.cuh"
#include "kernels/cuda/attention/span_blocks.cuh"

// Flash attention over spans for heads of 256 and for soft caps, by mma.sync on every card. One split's sums
// fill a thread's registers, so the queries stay in shared memory, and splits are merged in global memory.
namespace gorgon::cuda {
namespace {

static_assert(kAttentionTile == kWarpgroupQueries && kAttentionTile == kWarpgroup / 32 * kPageTokens);

struct GeneralArgs {
  AttentionArgs attention;
  AttentionParts parts;
  int group;
  int blocks_per_segment;
  ScoreScales scales;
};

__device__ int warp_first_line() { return static_cast<int>(threadIdx.x / 32) * kPageTokens; }

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until the whole block has all but its latest kPending commits.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

// 64 vectors in shared memory. Each warp brings 16 of them: its own queries, or one page.
template <class Element, int kHeadDim>
struct VectorTile {
  static constexpr int kBytes = kAttentionTile * kHeadDim * 2;
  static constexpr int kChunks = kHeadDim / 8;
  static constexpr int kPasses = kPageTokens * kChunks / 32;
  uint32_t address;

  static __device__ int line(int pass) { return pass * (32 / kChunks) + lane() / kChunks; }
  static __device__ int chunk() { return lane() % kChunks; }
  __device__ uint32_t place(int pass) const {
    const uint32_t first = address + swizzled_offset<kHeadDim>(warp_first_line() + line(0), chunk());
    return swizzled_step<kHeadDim>(first, pass * (32 / kChunks), 0);
  }

  // `offset` is the page's first element. Lines outside `seen` are not read, and become zeros.
  __device__ __forceinline__ void fetch_page(const KvLayer& kv, int64_t offset, Range seen) const {
    offset += lane() * 8;
    if (kv.dtype != DType::FP8) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        copy_async(place(pass), static_cast<const Element*>(kv.data) + offset + pass * 32 * 8,
                   seen.contains(line(pass)) ? 16 : 0);
      }
      return;
    }
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int first = 0; first < kPasses; first += kAtOnce) {
      Pack<Float8, 8> narrow[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (seen.contains(line(first + i)))
          narrow[i] =
              Pack<Float8, 8>::load(static_cast<const Float8*>(kv.data) + offset + (first + i) * 32 * 8);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        store_floats(static_cast<Element*>(__cvta_shared_to_generic(place(first + i))), narrow[i].floats());
    }
  }
};

// Adds a split's sums to what this thread has written before, and clears them.
template <int kHeadDim>
__device__ __forceinline__ void merge_into_part(const GeneralArgs& args, const Query (&queries)[2], int part,
                                                bool is_first, const QueryRows<kHeadDim>& rows,
                                                float (&sums)[kHeadDim / 2]) {
  constexpr int kAtOnce = 16;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (queries[side].row < 0) continue;
    const int64_t index = args.parts.index(args.attention, queries[side].row, queries[side].head, part);
    if (lane() % 4 == 0) args.parts.sums[index] = rows.merged_sums[side];
    float* values = args.parts.values + index * kHeadDim + lane() % 4 * 2;
    const MergeFactors factors = rows.merge_factors(side);
#pragma unroll
    for (int first = 0; first < kHeadDim / 8; first += kAtOnce) {
      Floats<2> merged[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        merged[i] = is_first ? Floats<2>{} : load_floats<2>(values + 8 * (first + i));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* pair = sums + 4 * (first + i) + 2 * side;
        store_floats<2>(values + 8 * (first + i),
                        {{factors(merged[i].at[0], pair[0]), factors(merged[i].at[1], pair[1])}});
      }
    }
  }
#pragma unroll
  for (float& sum : sums) sum = 0;
}

template <class Element, int kHeadDim>
__device__ __forceinline__ void score_tile(Scores& scores, uint32_t queries, uint32_t keys) {
  const uint32_t first = queries + swizzled_offset<kHeadDim>(warp_first_line() + lane() % 16, lane() / 16);
#pragma unroll
  for (int k = 0; k < kHeadDim / 16; ++k) {
    Fragment slice;
    load_fragment(slice, swizzled_step<kHeadDim>(first, 0, 2 * k));
    add_key_slice<Element, kHeadDim>(scores, slice, keys, k);
  }
}

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kWarpgroup, 2) general_kernel(const __grid_constant__ GeneralArgs args) {
  using Tile = VectorTile<Element, kHeadDim>;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const KvLayer& kv = attention.kv;
  const int part = static_cast<int>(blockIdx.x) % args.parts.count;
  const int kv_head = static_cast<int>(blockIdx.x) / args.parts.count;
  const BlockPlace place = place_block(args, kWarpgroupQueries);
  const int warp_queries = place.segment.rows * args.group - place.first_query - warp_first_line();
  const auto query_at = [&](int line) {
    const int index = place.first_query + warp_first_line() + line;
    if (line >= warp_queries) return Query{};
    return Query{place.segment.first_row + index / args.group, kv_head * args.group + index % args.group};
  };

  QueryRows<kHeadDim> rows;
  const Query queries[2] = {query_at(lane() / 4), query_at(lane() / 4 + 8)};
  Range visible{INT_MAX, 0};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (queries[side].row < 0) continue;
    rows.spans[side] = attention.rows[queries[side].row].span;
    if (rows.spans[side].size() > 0) visible = Cover{}(visible, rows.spans[side]);
  }
  visible = seen_by_block<kWarpgroup>(visible);
  TileWalk walk(visible, part, args.parts.count, args.parts.splits);
  if (walk.done()) {
    if (blockIdx.x == 0 && blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  const Tile query_tile{aligned_dynamic_shared()};
  const Tile keys{query_tile.address + Tile::kBytes};
  const Tile values{keys.address + Tile::kBytes};
  // In place of a page that no query sees, it takes a visible one, and reads none of it.
  const auto look_up_page = [&] {
    const int position = min(max(walk.start() + warp_first_line(), visible.begin), visible.end - 1);
    return static_cast<int>(place.segment.pages[position / kPageTokens]);
  };
  int page = look_up_page();
  // It always commits, so that await_copies() can count.
  const auto fetch = [&](const Tile& tile, int64_t further) {
    if (!walk.done()) {
      const int first = walk.start() + warp_first_line();
      tile.fetch_page(kv, kv.key_offset(page * kPageTokens, kv_head) + further,
                      {visible.begin - first, visible.end - first});
    }
    commit_copies();
  };
  if (visible.end > place.segment.kv_length) await_earlier_kernels();
  fetch(keys, 0);
  fetch(values, kv.value_distance());

  // In plain decoding only the first warp has queries. The others just fetch.
  const bool multiplies = warp_queries > 0;
  await_earlier_kernels();
#pragma unroll 1
  for (int pass = 0; multiplies && pass < Tile::kPasses; ++pass) {
    const Query query = query_at(Tile::line(pass));
    copy_async(query_tile.place(pass),
               attention.qkv.row<Element>(max(query.row, 0)) + query.head * kHeadDim + Tile::chunk() * 8,
               query.row < 0 ? 0 : 16);
  }
  commit_copies();
  await_copies<0>();

  const Range common = rows.common_span();
  float sums[kHeadDim / 2] = {};
  bool is_first_split = true;
  // The next keys arrive under the softmax and the values' product, and the next values under the keys'.
  while (!walk.done()) {
    const int start = walk.start();
    const bool ends_split = walk.advance();
    if (!walk.done()) page = look_up_page();
    Scores scores = {};
    await_copies<1>();
    if (multiplies) score_tile<Element, kHeadDim>(scores, query_tile.address, keys.address);
    __syncthreads();
    fetch(keys, 0);

    Fragment weights[4] = {};
    if (multiplies) {
      if (args.scales.inner > 0) {
#pragma unroll
        for (float& score : scores) score = squashed(score, args.scales);
      }
      const bool masks = start < common.begin || start + kAttentionTile > common.end;
      rows.template weigh_tile<2>(scores, start, masks, args.scales.outer);
      rows.rescale(sums);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights[i / 4][i % 4] = pack_pair<Element>(scores[2 * i], scores[2 * i + 1]);
    }
    await_copies<1>();
    if (multiplies) add_values<Element>(sums, weights, values.address);
    __syncthreads();
    fetch(values, kv.value_distance());

    if (multiplies && ends_split) {
      rows.end_split();
      merge_into_part(args, queries, part, is_first_split, rows, sums);
      is_first_split = false;
    }
  }
}

}  // namespace

int general_span_blocks(const AttentionArgs& args) { return blocking_for(args, 1).blocks * args.kv.kv_heads; }

void attend_to_general_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  if (args.kv.head_dim < 128) throw std::logic_error("soft caps need heads of 128 or 256 on a GPU");
  const Blocking blocking = blocking_for(args, 1);
  const GeneralArgs general{args, parts, blocking.group, blocking.blocks_per_segment, score_scales(args)};
  const dim3 blocks(args.kv.kv_heads * parts.count, blocking.blocks);
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<128, 256>(args.kv.head_dim, [&](auto head_dim) {
      constexpr int kHeadDim = decltype(head_dim)::value;
      launch(queue, general_kernel<Element, kHeadDim>,
             {blocks, kWarpgroup, 3 * VectorTile<Element, kHeadDim>::kBytes + kSwizzleBytes}, general);
    });
  });
}

}  // namespace gorgon::cuda
