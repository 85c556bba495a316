#pragma once

#include "kernels/cuda/attention_products.cuh"

namespace gorgon::cuda {

// Brings every `stride`th tile of a sequence's paged KV into shared memory, kAhead tiles early.
// FP8 tiles arrive in a staging ring, and are widened to FP16 when their turn comes.
template <int kHeadDim, int kThreads, bool kFp8>
class KvTiles {
 public:
  static constexpr int kVectorBytes = kHeadDim * (kFp8 ? 1 : 2);
  static constexpr int kStoredBytes = kAttentionTile * kVectorBytes;  // Of a tile's keys, or its values.
  static constexpr int kWideBytes = kAttentionTile * kHeadDim * 2;
  // A lone warpgroup keeps fewer, since three such blocks share a multiprocessor.
  static constexpr int kAhead = kFp8 || kThreads > kWarpgroup ? 2 : 1;
  static constexpr int kBuffers = kFp8 ? kAhead : kAhead + 1;
  static constexpr int kSharedBytes =
      kBuffers * 2 * kStoredBytes + (kFp8 ? 2 * kWideBytes : 0) + kSwizzleBytes;

  // Positions outside `visible` arrive as zeros: they may hold another sequence's NaNs.
  __device__ KvTiles(const KvLayer& kv, int kv_head, const PageId* pages, Range visible, int first_tile,
                     int stride)
      : head_(static_cast<const char*>(kv.data) + kv_head * kPageTokens * kVectorBytes),
        page_bytes_(2 * kv.kv_heads * kPageTokens * kVectorBytes),
        pages_(pages),
        visible_(visible),
        next_start_(first_tile * kAttentionTile),
        step_(stride * kAttentionTile),
        ring_(aligned_dynamic_shared()) {
    look_up_pages();
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int buffer = 0; buffer < kAhead; ++buffer) request(buffer);
  }

  // The address of the next tile's keys; its values are kWideBytes further. It is valid until the next call.
  __device__ __forceinline__ uint32_t take() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - 1) : "memory");
    const int arrived = oldest_;
    oldest_ = oldest_ + 1 == kBuffers ? 0 : oldest_ + 1;
    uint32_t tile = ring_ + arrived * 2 * kStoredBytes;
    if constexpr (kFp8) {
      __syncthreads();
      tile = widen_tile(tile);
    }
#if GORGON_WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
    request((arrived + kAhead) % kBuffers);
    return tile;
  }

 private:
  static constexpr int kChunks = kVectorBytes / 16;
  static constexpr int kPassPositions = kThreads / kChunks;
  static constexpr int kPasses = kAttentionTile / kPassPositions;
  static constexpr int kPassesPerPage = kPassPositions < kPageTokens ? kPageTokens / kPassPositions : 1;

  static __device__ int chunk() { return static_cast<int>(threadIdx.x) % kChunks; }
  static __device__ int line(int pass) {
    return pass * kPassPositions + static_cast<int>(threadIdx.x) / kChunks;
  }

  static __device__ uint32_t stored_offset(int pass) {
    return kFp8 ? (pass * kThreads + threadIdx.x) * 16 : swizzled_offset(line(pass), chunk());
  }

  // A tile early, so that the copies never wait for the page table.
  __device__ __forceinline__ void look_up_pages() {
#pragma unroll
    for (int pass = 0; pass < kPasses; pass += kPassesPerPage) {
      const int position = min(next_start_ + line(pass), visible_.end - 1);
      next_pages_[pass / kPassesPerPage] = static_cast<int>(pages_[position / kPageTokens]);
    }
  }

  __device__ __forceinline__ void request(int buffer) {
    if (next_start_ < visible_.end) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const char* key = head_ + int64_t{next_pages_[pass / kPassesPerPage]} * page_bytes_ +
                          line(pass) % kPageTokens * kVectorBytes + chunk() * 16;
        const uint32_t target = ring_ + buffer * 2 * kStoredBytes + stored_offset(pass);
        const int bytes = visible_.contains(next_start_ + line(pass)) ? 16 : 0;
        copy_async(target, key, bytes);
        copy_async(target + kStoredBytes, key + page_bytes_ / 2, bytes);
      }
      next_start_ += step_;
      look_up_pages();
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  static __device__ __forceinline__ void copy_async(uint32_t target, const void* source, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
                 : "memory");
  }

  // Each thread widens just what it copied itself.
  __device__ __forceinline__ uint32_t widen_tile(uint32_t stored) const {
    const uint32_t wide = ring_ + kBuffers * 2 * kStoredBytes;
    const auto at = [](uint32_t address) { return static_cast<uint4*>(__cvta_shared_to_generic(address)); };
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint4 narrow[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        narrow[pass] = *at(stored + side * kStoredBytes + stored_offset(pass));
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        // Threads of the second panel go in the other order, which keeps them off the first one's banks.
        const int flip = chunk() / 4;
        const uint4 bytes = narrow[pass];
        *at(wide + side * kWideBytes + swizzled_offset(line(pass), 2 * chunk() + flip)) =
            widen_eight(flip == 0 ? bytes.x : bytes.z, flip == 0 ? bytes.y : bytes.w);
        *at(wide + side * kWideBytes + swizzled_offset(line(pass), 2 * chunk() + 1 - flip)) =
            widen_eight(flip == 0 ? bytes.z : bytes.x, flip == 0 ? bytes.w : bytes.y);
      }
    }
    return wide;
  }

  static __device__ __forceinline__ uint4 widen_eight(uint32_t first, uint32_t second) {
    const auto pair = [](uint32_t bytes) {
      const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bytes), __NV_E4M3);
      uint32_t word;
      memcpy(&word, &wide, sizeof(word));
      return word;
    };
    return {pair(first), pair(first >> 16), pair(second), pair(second >> 16)};
  }

  const char* head_;
  int page_bytes_;
  const PageId* pages_;
  Range visible_;
  int next_start_;
  int step_;
  uint32_t ring_;
  int oldest_ = 0;
  int next_pages_[kPasses / kPassesPerPage];
};

}  // namespace gorgon::cuda
