#pragma once

#include <utility>

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_products.cuh"
#include "kernels/cuda/bulk_copy.cuh"

namespace gorgon::cuda {

inline constexpr int kMaxKvStages = 6;

constexpr int mapped_tiles_bytes(int head_dim, int stages) {
  return stages * 2 * kAttentionTile * head_dim * 2 + kSwizzleBytes;
}

#if GORGON_WGMMA

// Brings a walk's tiles of a 16-bit paged KV cache into two rings by TMA, with the calls of CopiedTiles.
// Each warp of the last warpgroup fetches one page of every tile: that warpgroup is the later to free a
// stage.
template <int kHeadDim, int kThreads>
class MappedTiles {
 public:
  static constexpr bool kKeepsValues = true;

  // A block-wide barrier must come between this and the constructor.
  static __device__ void init_signals() {
    if (threadIdx.x >= 2 * kMaxKvStages) return;
    Signals& ring = signals(static_cast<int>(threadIdx.x) / kMaxKvStages);
    ring.full[threadIdx.x % kMaxKvStages].init(kTilePages);
    ring.free[threadIdx.x % kMaxKvStages].init(kThreads / 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ MappedTiles(const CUtensorMap& map, int stages, int kv_heads, int kv_head, const PageId* pages,
                         TileWalk walk)
      : map_(map),
        stages_(stages),
        kv_heads_(kv_heads),
        kv_head_(kv_head),
        pages_(pages),
        walk_(walk),
        ring_(aligned_dynamic_shared()),
        my_page_(
            __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / 32 - (kThreads / 32 - kTilePages), 0)) {
    if (my_page_ >= 0) look_up_page();
  }

  __device__ __forceinline__ void start() {
    if (my_page_ < 0) return;
#pragma unroll 1
    for (int stage = 0; stage < stages_ && !walk_.done(); ++stage) {
      fetch(kKeys, stage, next_page_);
      fetch(kValues, stage, next_page_);
      walk_.advance();
      look_up_page();
    }
  }

  __device__ __forceinline__ uint32_t keys() {
    // A lone warpgroup mostly waits for memory, and should have asked for all it can by then.
    if (kThreads == kWarpgroup) refill();
    return take(kKeys);
  }
  __device__ __forceinline__ uint32_t values() { return take(kValues); }
  __device__ __forceinline__ void request() {
    if (kThreads > kWarpgroup) refill();
  }
  __device__ __forceinline__ void release_keys() { release(kKeys); }
  __device__ __forceinline__ void release_values() { release(kValues); }

 private:
  static constexpr int kKeys = 0;
  static constexpr int kValues = 1;
  static constexpr int kTilePages = kAttentionTile / kPageTokens;
  static constexpr int kPageBytes = kPageTokens * kHeadDim * 2;

  struct Signals {
    Barrier full[kMaxKvStages];
    Barrier free[kMaxKvStages];
  };

  static __device__ Signals& signals(int ring) {
    __shared__ Signals rings[2];
    return rings[ring];
  }

  __device__ uint32_t stage_address(int ring, int stage) const {
    return ring_ + (2 * stage + ring) * kTilePages * kPageBytes;
  }

  // In place of a page that no query sees, it takes a visible one. Any finite values will do.
  __device__ __forceinline__ void look_up_page() {
    const Range visible = walk_.visible();
    const uint32_t position =
        min(max(walk_.start() + my_page_ * kPageTokens, visible.begin), visible.end - 1);
    next_page_ = walk_.done() ? -1 : static_cast<int>(pages_[position / kPageTokens]);
  }

  __device__ __forceinline__ void fetch(int ring, int stage, int page) const {
    if (threadIdx.x % 32 == 0) {
      Barrier& full = signals(ring).full[stage];
      full.arrive_expecting(kPageBytes);
      copy_box(stage_address(ring, stage) + my_page_ * kPageBytes, map_,
               int4{0, 0, 0, ((2 * page + ring) * kv_heads_ + kv_head_) * (kPageTokens / 8)}, full,
               kThreads == kWarpgroup ? evict_first_policy() : evict_normal_policy());
    }
    __syncwarp();
  }

  // Into the stages that the last tile's keys and the values before those have left.
  __device__ __forceinline__ void refill() {
    const auto fetch_when_free = [&](int ring, int page) {
      if (page < 0) return;
      const RingCursor& next = cursors_[ring];
      const int stage = (next.stage == 0 ? stages_ : next.stage) - 1;
      signals(ring).free[stage].wait(next.stage == 0 ? next.parity ^ 1 : next.parity);
      fetch(ring, stage, page);
    };
    if (my_page_ < 0 || std::exchange(at_first_tile_, false)) return;
    fetch_when_free(kValues, pending_page_);
    fetch_when_free(kKeys, next_page_);
    pending_page_ = next_page_;
    if (walk_.done()) return;
    walk_.advance();
    look_up_page();
  }

  __device__ __forceinline__ uint32_t take(int ring) const {
    signals(ring).full[cursors_[ring].stage].wait(cursors_[ring].parity);
    return stage_address(ring, cursors_[ring].stage);
  }

  __device__ __forceinline__ void release(int ring) {
    if (threadIdx.x % 32 == 0) signals(ring).free[cursors_[ring].stage].arrive();
    cursors_[ring].advance(stages_);
  }

  const CUtensorMap& map_;
  int stages_;
  int kv_heads_;
  int kv_head_;
  const PageId* pages_;
  TileWalk walk_;
  uint32_t ring_;
  int my_page_;  // Within a tile. Negative in warps that fetch nothing.
  int next_page_ = -1;
  int pending_page_ = -1;  // Its keys are on their way, and its values wait for a stage.
  bool at_first_tile_ = true;
  RingCursor cursors_[2];
};

#endif

}  // namespace gorgon::cuda
