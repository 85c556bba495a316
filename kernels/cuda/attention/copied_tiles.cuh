#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_products.cuh"

namespace gorgon::cuda {

// Brings a walk's tiles of paged KV into shared memory by cp.async, kAhead tiles early: for FP8, and for
// cards without TMA. FP8 tiles arrive in a staging ring, and are widened to FP16 when their turn comes.
template <int kHeadDim, int kThreads, bool kFp8>
class CopiedTiles {
 public:
  static constexpr int kVectorBytes = kHeadDim * (kFp8 ? 1 : 2);
  static constexpr int kStoredBytes = kAttentionTile * kVectorBytes;  // Of a tile's keys, or its values.
  static constexpr int kWideBytes = kAttentionTile * kHeadDim * 2;
  // A lone warpgroup keeps fewer, since several such blocks share a multiprocessor.
  static constexpr int kAhead = kFp8 || kThreads > kWarpgroup ? 2 : 1;
  static constexpr int kKept = kThreads / kWarpgroup;  // How many of the latest tiles stay valid.
  static constexpr bool kKeepsValues = kKept > 1;      // The tile before's, past the next keys().
  static constexpr int kBuffers = kFp8 ? kAhead : kAhead + kKept;
  static constexpr int kSharedBytes =
      kBuffers * 2 * kStoredBytes + (kFp8 ? kKept * 2 * kWideBytes : 0) + kSwizzleBytes;

  // Positions outside `visible` are not read, and arrive as zeros.
  __device__ CopiedTiles(const KvLayer& kv, int kv_head, const PageId* pages, TileWalk walk)
      : head_(static_cast<const char*>(kv.data) +
              (kv_head * kPageTokens + line(0) % kPageTokens) * kVectorBytes + chunk() * 16),
        page_bytes_(2 * kv.kv_heads * kPageTokens * kVectorBytes),
        pages_(pages),
        walk_(walk),
        ring_(aligned_dynamic_shared()) {
    look_up_pages();
  }

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int tile = 0; tile < kAhead; ++tile) request(true);
  }

  // The address of the next tile's keys. request() must follow.
  __device__ __forceinline__ uint32_t keys() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    uint32_t tile = ring_ + (requested_ - kAhead) % kBuffers * 2 * kStoredBytes;
    if constexpr (kFp8) {
      __syncthreads();
      tile = widen_tile(tile);
    }
#if GORGON_WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
    newer_values_ = tile + kWideBytes;
    return tile;
  }

  __device__ __forceinline__ uint32_t first_keys() { return keys(); }
  __device__ void release_keys() { values_ = newer_values_; }
  // Of the tile whose keys were last released.
  __device__ uint32_t values() const { return values_; }
  __device__ void release_values() {}

  __device__ __forceinline__ void request(bool /*has_next*/) {
    if (!walk_.done()) {
      const Range visible = walk_.visible();
      if (walk_.start() >= visible.begin && walk_.start() + kAttentionTile <= visible.end) {
        copy_tile([](int /*pass*/) { return true; });
      } else {
        copy_tile([&](int pass) { return visible.contains(walk_.start() + line(pass)); });
      }
      walk_.advance();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    ++requested_;
    if (!walk_.done()) look_up_pages();
  }

 private:
  static constexpr int kChunks = kVectorBytes / 16;
  static constexpr int kPassPositions = kThreads / kChunks;
  static constexpr int kPasses = kAttentionTile / kPassPositions;
  static constexpr int kPassesPerPage = kPassPositions < kPageTokens ? kPageTokens / kPassPositions : 1;

  static __device__ int chunk() { return static_cast<int>(threadIdx.x % kChunks); }
  static __device__ int line(int pass) {
    return pass * kPassPositions + static_cast<int>(threadIdx.x / kChunks);
  }

  // Passes lie whole periods of the swizzle apart, so all their addresses are constants from the first.
  static __device__ uint32_t stored_offset(int pass) {
    return kFp8 ? threadIdx.x * 16 + pass * kThreads * 16
                : swizzled_offset<kHeadDim>(line(0), chunk()) + pass * kPassPositions * kVectorBytes;
  }

  // Staged FP8 keys are swizzled, so that the words which widen_tile() reads at once lie in different banks.
  static __device__ uint32_t key_turn() { return threadIdx.x / 8 % 4 * 16; }

  // A tile early, so that the copies never wait for the page table.
  __device__ __forceinline__ void look_up_pages() {
    const uint32_t first = static_cast<uint32_t>(walk_.start() + line(0)) / kPageTokens;
    const uint32_t last = static_cast<uint32_t>(walk_.visible().end - 1) / kPageTokens;
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += kPassesPerPage) {
      next_pages_[pass / kPassesPerPage] =
          static_cast<int>(pages_[min(first + pass * kPassPositions / kPageTokens, last)]);
    }
  }

  template <class IsVisible>
  __device__ __forceinline__ void copy_tile(IsVisible is_visible) const {
    const uint32_t buffer = ring_ + requested_ % kBuffers * 2 * kStoredBytes + stored_offset(0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const char* page = head_ + int64_t{next_pages_[pass / kPassesPerPage]} * page_bytes_;
      const int within = pass % kPassesPerPage * kPassPositions * kVectorBytes;
      const uint32_t target = buffer + pass * kPassPositions * kVectorBytes;
      const int bytes = is_visible(pass) ? 16 : 0;
      copy_async(kFp8 ? target ^ key_turn() : target, page + within, bytes);
      copy_async(target + kStoredBytes, page + page_bytes_ / 2 + within, bytes);
    }
  }

  // Keys get the order of dimensions in which decode.cu can load them: see fp8_first_dim().
  __device__ __forceinline__ uint32_t widen_tile(uint32_t stored) const {
    const uint32_t wide = ring_ + kBuffers * 2 * kStoredBytes + requested_ % kKept * 2 * kWideBytes;
    // Threads of the second panel go in the other order, which keeps them off the first one's banks.
    const int flip = chunk() / 4;
    const uint32_t first = wide + swizzled_offset<kHeadDim>(line(0), 2 * chunk() + flip);
    const auto at = [](uint32_t address) { return static_cast<uint4*>(__cvta_shared_to_generic(address)); };
    const uint32_t key_words = (stored + threadIdx.x / 4 * 64 + threadIdx.x % 4 * 4) ^ key_turn();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint4 narrow[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto word = [&](int pair) {
          return *reinterpret_cast<const uint32_t*>(at((key_words ^ 16 * pair) + pass * kThreads * 16));
        };
        narrow[pass] = side == 0 ? uint4{word(0), word(1), word(2), word(3)}
                                 : *at(stored + kStoredBytes + stored_offset(pass));
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint4 bytes = narrow[pass];
        const auto eight = [&](int half_way) {
          if (side == 1)
            return widen_eight(half_way == 0 ? bytes.x : bytes.z, half_way == 0 ? bytes.y : bytes.w);
          const int shift = 16 * half_way;
          return uint4{widen_fp8_pair(bytes.x >> shift), widen_fp8_pair(bytes.y >> shift),
                       widen_fp8_pair(bytes.z >> shift), widen_fp8_pair(bytes.w >> shift)};
        };
        const uint32_t further = side * kWideBytes + pass * kPassPositions * kHeadDim * 2;
        *at(first + further) = eight(flip);
        *at((first ^ 16) + further) = eight(flip ^ 1);
      }
    }
    return wide;
  }

  static __device__ __forceinline__ uint4 widen_eight(uint32_t first, uint32_t second) {
    return {widen_fp8_pair(first), widen_fp8_pair(first >> 16), widen_fp8_pair(second),
            widen_fp8_pair(second >> 16)};
  }

  const char* head_;
  int page_bytes_;
  const PageId* pages_;
  TileWalk walk_;
  uint32_t ring_;
  uint32_t requested_ = 0;
  uint32_t values_ = 0;
  uint32_t newer_values_ = 0;
  int next_pages_[kPasses / kPassesPerPage];
};

}  // namespace gorgon::cuda
