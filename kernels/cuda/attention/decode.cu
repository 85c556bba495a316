#include <algorithm>
#include <climits>

#include "kernels/cuda/fragments.cuh"
#include "kernels/cuda/kernels.h"

// Spans of an FP8 cache, for many sequences with few queries each. A 64-query tile would be nearly
// empty, so here positions take the tensor cores' 16-row side, and KV goes from memory straight to
// registers. One warp serves one sequence, KV head and split.
namespace gorgon::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kPagesAtOnce = 2;
constexpr int kStride = kPagesAtOnce * kPageTokens;
static_assert(kAttentionTile % kStride == 0);

struct DecodeArgs {
  AttentionArgs attention;
  AttentionParts parts;
  float score_scale;
};

// A lane's row and column pair in mma.sync's fragments.
__device__ int fragment_row() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ int fragment_pair() { return static_cast<int>(threadIdx.x % 4); }

// A sum may take its terms in any order, so each lane loads whole 16-byte runs of dimensions, and the
// queries are shuffled to match.
template <int kHeadDim>
struct Page {
  static constexpr int kValueDims = kHeadDim / 8;
  uint32_t keys[2][kHeadDim / 16];     // Two positions, 8 apart.
  uint32_t values[4][kValueDims / 4];  // Two neighbouring positions, and the two 8 further.

  __device__ __forceinline__ void load(const Float8* head, int64_t value_distance) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Float8* key = head + (fragment_row() + 8 * side) * kHeadDim + 16 * fragment_pair();
#pragma unroll
      for (int run = 0; run < kHeadDim / 64; ++run) copy<16>(&keys[side][4 * run], key + 64 * run);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = 2 * fragment_pair() + i % 2 + i / 2 * 8;
      copy<kValueDims>(values[i], head + value_distance + position * kHeadDim + fragment_row() * kValueDims);
    }
  }

  // scores[i]: position fragment_row() + 8 * (i / 2), query 2 * fragment_pair() + i % 2.
  __device__ __forceinline__ void score(float (&scores)[4],
                                        const uint32_t (&queries)[kHeadDim / 16][2]) const {
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      const uint32_t slice[4] = {widen_fp8_pair(keys[0][k]), widen_fp8_pair(keys[1][k]),
                                 widen_fp8_pair(keys[0][k] >> 16), widen_fp8_pair(keys[1][k] >> 16)};
      multiply_fragments<half>(scores, slice, queries[k]);
    }
  }

  // out[m][i]: dimension fragment_row() * kValueDims + 2 * m + i / 2, and the same query.
  __device__ __forceinline__ void add_values(float (&out)[kHeadDim / 16][4],
                                             const float (&weights)[4]) const {
    const uint32_t by_query[2] = {transposed_pair<half>(weights[0], weights[1]),
                                  transposed_pair<half>(weights[2], weights[3])};
#pragma unroll
    for (int m = 0; m < kHeadDim / 16; ++m) {
      const uint32_t interleave = m % 2 == 0 ? 0x5140 : 0x7362;
      const uint32_t near = __byte_perm(values[0][m / 2], values[1][m / 2], interleave);
      const uint32_t far = __byte_perm(values[2][m / 2], values[3][m / 2], interleave);
      const uint32_t slice[4] = {widen_fp8_pair(near), widen_fp8_pair(near >> 16), widen_fp8_pair(far),
                                 widen_fp8_pair(far >> 16)};
      multiply_fragments<half>(out[m], slice, by_query);
    }
  }

 private:
  template <int kBytes>
  static __device__ __forceinline__ void copy(uint32_t* words, const Float8* source) {
    const auto loaded = __ldcs(reinterpret_cast<const typename Pack<Float8, kBytes>::Word*>(source));
    memcpy(words, &loaded, kBytes);
  }
};

template <class Combine>
__device__ __forceinline__ float over_positions(float value, Combine combine) {
#pragma unroll
  for (int lanes = 4; lanes < 32; lanes *= 2) value = combine(value, shuffle_xor(value, lanes));
  return value;
}

// Turns one query's scores into weights, and returns the factor for what was summed before.
__device__ __forceinline__ float softmax_step(SoftmaxSums& sums, Range span, float (&scores)[kPagesAtOnce][4],
                                              int side, int start, float scale) {
  const auto score = [&](int i) -> float& { return scores[i / 2][i % 2 * 2 + side]; };
  float largest = sums.largest;
#pragma unroll
  for (int i = 0; i < 2 * kPagesAtOnce; ++i) {
    score(i) = span.contains(start + 8 * i + fragment_row()) ? score(i) * scale : -INFINITY;
    largest = fmaxf(largest, score(i));
  }
  largest = over_positions(largest, FloatMax{});
  const float offset = largest == -INFINITY ? 0 : largest;
  const float carried = power_of_two(sums.largest - offset);
  sums = {largest, sums.total * carried};
#pragma unroll
  for (int i = 0; i < 2 * kPagesAtOnce; ++i) sums.total += score(i) = power_of_two(score(i) - offset);
  return carried;
}

template <class Element, int kHeadDim>
__global__ void __launch_bounds__(kWarps * 32, 3) decode_kernel(const __grid_constant__ DecodeArgs args) {
  release_next_kernel();
  await_earlier_kernels();
  const AttentionArgs& attention = args.attention;
  const KvLayer& kv = attention.kv;
  const int splits = args.parts.splits;
  const int task = static_cast<int>(blockIdx.x * kWarps + threadIdx.x / 32);
  const int kv_head = task % kv.kv_heads;
  const int split = task / kv.kv_heads % splits;
  if (task / kv.kv_heads / splits >= attention.segment_range.size()) return;
  const SegmentInfo segment = attention.segments[attention.segment_range.begin + task / kv.kv_heads / splits];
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
  int start = first_tile_of(visible, split, splits) * kAttentionTile;
  if (start >= visible.end) return;

  uint32_t queries[kHeadDim / 16][2] = {};
  if (fragment_row() < query_count) {
    const Element* query =
        attention.qkv.row<Element>(row_of(fragment_row())) + head_of(fragment_row()) * kHeadDim;
#pragma unroll
    for (int k = 0; k < kHeadDim / 16; ++k) {
      const Floats<4> dims = load_floats<4>(query + k / 4 * 64 + 16 * fragment_pair() + k % 4 * 4);
      for (int i = 0; i < 2; ++i) queries[k][i] = pack_pair<half>(dims.at[2 * i], dims.at[2 * i + 1]);
    }
  }

  PageId ids[kPagesAtOnce];
  const auto look_up_pages = [&](int first) {
    for (int i = 0; i < kPagesAtOnce; ++i)
      ids[i] = segment.pages[min(first + i * kPageTokens, visible.end - 1) / kPageTokens];
  };
  look_up_pages(start);
  const Float8* head = static_cast<const Float8*>(kv.data) + kv.key_offset(0, kv_head);
  SoftmaxSums sums[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
  float out[kHeadDim / 16][4] = {};
  while (start < visible.end) {
    Page<kHeadDim> pages[kPagesAtOnce];
#pragma unroll
    for (int i = 0; i < kPagesAtOnce; ++i)
      pages[i].load(head + static_cast<int>(ids[i]) * kv.page_elements(), kv.value_distance());
    const int next =
        start + kStride + ((start + kStride) % kAttentionTile == 0 ? (splits - 1) * kAttentionTile : 0);
    look_up_pages(next);

    float scores[kPagesAtOnce][4] = {};
#pragma unroll
    for (int i = 0; i < kPagesAtOnce; ++i) pages[i].score(scores[i], queries);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float carried = softmax_step(sums[side], spans[side], scores, side, start, args.score_scale);
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) out[i / 2][i % 2 * 2 + side] *= carried;
    }
#pragma unroll
    for (int i = 0; i < kPagesAtOnce; ++i) pages[i].add_values(out, scores[i]);
    start = next;
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = 2 * fragment_pair() + side;
    sums[side].total = over_positions(sums[side].total, Sum{});
    if (query >= query_count) continue;
    const int64_t part = args.parts.index(attention, row_of(query), head_of(query), split);
    args.parts.sums[part] = sums[side];
    Floats<kHeadDim / 8> dims;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) dims.at[i] = out[i / 2][i % 2 * 2 + side];
    store_floats(args.parts.values + part * kHeadDim + fragment_row() * (kHeadDim / 8), dims);
  }
}

}  // namespace

int decode_splits(const Queue& queue, const AttentionArgs& args) {
  const int tasks = args.segment_range.size() * args.kv.kv_heads;
  const bool few_queries = args.longest_segment * args.query_heads <= 8 * args.kv.kv_heads;
  if (args.kv.dtype != DType::FP8 || !few_queries || tasks < queue.multiprocessors) return 0;
  // Several rounds of warps, so that the last and partly filled one is short.
  return std::min(ceil_div(5 * queue.multiprocessors * 3 * kWarps, tasks), kMaxAttentionSplits);
}

void decode_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  const dim3 blocks(ceil_div(args.segment_range.size() * args.kv.kv_heads * parts.splits, kWarps));
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    with_size_for<64, 128>(args.kv.head_dim, [&](auto head_dim) {
      launch(queue, decode_kernel<Element, head_dim()>, {blocks, kWarps * 32},
             {args, parts, score_scale(args.kv)});
    });
  });
}

}  // namespace gorgon::cuda
