#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/staged_bytes.cuh"

// One warp's attention over tiles of an FP8 cache, for up to eight queries.
namespace gorgon::cuda {

// A lane's row and column pair in mma.sync's fragments.
__device__ __forceinline__ int fragment_row() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ __forceinline__ int fragment_pair() { return static_cast<int>(threadIdx.x % 4); }

// Each lane loads whole 16-byte runs of dimensions, and the queries are shuffled to match.
template <int kHeadDim>
struct Page {
  static constexpr int kValueDims = kHeadDim / 8;
  uint32_t keys[2][kHeadDim / 16];     // Two positions, 8 apart.
  uint32_t values[4][kValueDims / 4];  // Two neighbouring positions, and the two 8 further.

  __device__ __forceinline__ void load_keys(const StagedBytes<kHeadDim, true>& tile, int page) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int run = 0; run < kHeadDim / 64; ++run)
        tile.template read<16>(&keys[side][4 * run], 2 * page + side, fragment_row(),
                               64 * run + 16 * fragment_pair());
    }
  }

  __device__ __forceinline__ void load_values(const StagedBytes<kHeadDim, false>& tile, int page) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      tile.template read<kValueDims>(values[i], 2 * page + i / 2, 2 * fragment_pair() + i % 2,
                                     fragment_row() * kValueDims);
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
};

// In the order in which QueryRows adds its eight totals.
template <class Combine>
__device__ __forceinline__ float over_positions(float value, Combine combine) {
  value = combine(value, shuffle_xor(value, 4));
  value = combine(value, shuffle_xor(value, 16));
  return combine(value, shuffle_xor(value, 8));
}

// Turns one query's scores into weights, and returns the factor for what was summed before.
__device__ __forceinline__ float weigh_tile(SoftmaxSums& sums, Range span, float (&scores)[kTilePages][4],
                                            int side, int start, float scale) {
  const auto score = [&](int i) -> float& { return scores[i / 2][i % 2 * 2 + side]; };
#pragma unroll
  for (int i = 0; i < 8; ++i) score(i) = span.contains(start + 8 * i + fragment_row()) ? score(i) : kMasked;
  const float largest = over_positions(combine_in_pairs<8>(score, FloatMax{}) * scale, FloatMax{});
  const float carried = follow(sums.offset, largest, kTileSlack);
#pragma unroll
  for (int i = 0; i < 8; ++i) score(i) = weight_of(score(i), scale, sums.offset);
  sums.total = sums.total * carried + combine_in_pairs<8>(score, Sum{});
  return carried;
}

constexpr int staging_bytes(int head_dim) { return 2 * kAttentionTile * head_dim; }

// One warp's way through its splits. The next tile's keys and values set out as soon as this one's are read.
template <int kHeadDim>
class WarpWalk {
 public:
  __device__ WarpWalk(const KvLayer& kv, int kv_head, const PageId* pages, TileWalk walk)
      : head_(static_cast<const char*>(kv.data) + kv.key_offset(0, kv_head)),
        page_bytes_(static_cast<int>(kv.page_elements())),
        pages_(pages),
        walk_(walk),
        keys_(staging()),
        values_(staging() + kAttentionTile * kHeadDim) {
    look_up_pages();
  }

  __device__ __forceinline__ void start() const {
    request(keys_, 0);
    request(values_, page_bytes_ / 2);
  }

  __device__ bool is_at(int split) const { return walk_.split() == split; }

  __device__ __forceinline__ void attend_to_split(const uint32_t (&queries)[kHeadDim / 16][2],
                                                  const Range (&spans)[2], float scale,
                                                  SoftmaxSums (&sums)[2], float (&out)[kHeadDim / 16][4]) {
    for (bool ended = false; !ended;) {
      const int start = walk_.start();
      ended = walk_.advance();
      look_up_pages();
      Page<kHeadDim> page;
      float scores[kTilePages][4] = {};
      await_older_copies();
#pragma unroll
      for (int i = 0; i < kTilePages; ++i) {
        page.load_keys(keys_, i);
        page.score(scores[i], queries);
      }
      request(keys_, 0);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float carried = weigh_tile(sums[side], spans[side], scores, side, start, scale);
#pragma unroll
        for (int i = 0; i < kHeadDim / 8; ++i) out[i / 2][i % 2 * 2 + side] *= carried;
      }
      await_older_copies();
#pragma unroll
      for (int i = 0; i < kTilePages; ++i) {
        page.load_values(values_, i);
        page.add_values(out, scores[i]);
      }
      request(values_, page_bytes_ / 2);
    }
  }

 private:
  static __device__ char* staging() { return dynamic_shared() + threadIdx.x / 32 * staging_bytes(kHeadDim); }

  __device__ __forceinline__ void look_up_pages() {
    if (walk_.done()) return;
#pragma unroll
    for (int i = 0; i < kTilePages; ++i)
      ids_[i] = pages_[min(walk_.start() + i * kPageTokens, walk_.visible().end - 1) / kPageTokens];
  }

  template <class Tile>
  __device__ __forceinline__ void request(const Tile& tile, int offset) const {
    __syncwarp();  // All lanes have read what this replaces.
    const auto source = [&](int i) { return head_ + offset + static_cast<int64_t>(ids_[i]) * page_bytes_; };
    const int visible = walk_.visible().end - walk_.start();
    if (!walk_.done() && visible >= kAttentionTile) {
#pragma unroll
      for (int i = 0; i < kTilePages; ++i) tile.copy_page(i, source(i));
    } else if (!walk_.done()) {
#pragma unroll
      for (int i = 0; i < kTilePages; ++i) tile.copy_page(i, source(i), visible - i * kPageTokens);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // All but the latest request.
  static __device__ __forceinline__ void await_older_copies() {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncwarp();
  }

  const char* head_;
  int page_bytes_;
  const PageId* pages_;
  TileWalk walk_;
  StagedBytes<kHeadDim, true> keys_;
  StagedBytes<kHeadDim, false> values_;
  PageId ids_[kTilePages];
};

}  // namespace gorgon::cuda
