#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_products.cuh"
#include "kernels/cuda/bulk_copy.cuh"

namespace gorgon::cuda {

inline constexpr int kMaxKvStages = 6;

constexpr int mapped_tiles_bytes(int head_dim, int stages) {
  return stages * 2 * kAttentionTile * head_dim * 2 + kSwizzleBytes;
}

#if GORGON_WGMMA

// A walk's tiles of a 16-bit paged KV cache, in two rings that TMA fills. A warpgroup of its own fetches
// them, each warp one page of every tile. The kThreads threads that multiply make the calls of CopiedTiles.
// With kPaired, two blocks that are neighbours in y have one walk, and each fetches half for both.
template <int kHeadDim, int kThreads, bool kPaired>
class MappedTiles {
 public:
  static constexpr bool kKeepsValues = true;

  // A block-wide barrier must come between this and all else.
  static __device__ void init_signals() {
    if (threadIdx.x >= 2 * kMaxKvStages) return;
    Signals& ring = signals(static_cast<int>(threadIdx.x) / kMaxKvStages);
    ring.full[threadIdx.x % kMaxKvStages].init(kTilePages);
    ring.free[threadIdx.x % kMaxKvStages].init(kThreads / 32 * kSharers);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ explicit MappedTiles(int stages) : stages_(stages), ring_(aligned_dynamic_shared()) {}

  // On the first lane of each fetching warp. With a map of half pages, it fetches little beyond the walk's
  // end.
  __device__ __forceinline__ void fetch(const CUtensorMap& map, const CUtensorMap* half_map, int kv_heads,
                                        int kv_head, const PageId* pages, TileWalk walk) const {
    const int my_page = static_cast<int>(threadIdx.x) / 32 % kTilePages;
    // In place of a page that no query sees, it takes a visible one. Any finite values will do.
    const auto look_up_page = [&] {
      const uint32_t position =
          min(max(walk.start() + my_page * kPageTokens, walk.visible().begin), walk.visible().end - 1);
      return static_cast<int>(pages[position / kPageTokens]);
    };
    const uint64_t policy = kThreads == kWarpgroup ? evict_first_policy() : evict_normal_policy();
    int next_page = look_up_page();
    int unused_stages = stages_;
    for (RingCursor next; !walk.done(); next.advance(stages_), --unused_stages) {
      const int page = next_page;
      // A stage that was filled before holds finite values already.
      const int visible = walk.visible().end - walk.start() - my_page * kPageTokens;
      const bool is_short = half_map != nullptr && unused_stages <= 0 && visible <= kPageTokens / 2;
      walk.advance();
      next_page = look_up_page();
#pragma unroll
      for (int ring = kKeys; ring <= kValues; ++ring) {
        signals(ring).free[next.stage].wait(next.parity ^ 1);
        Barrier& full = signals(ring).full[next.stage];
        full.arrive_expecting(!is_short ? kPageBytes : visible > 0 ? kPageBytes / 2 : 0);
        const uint32_t target = stage_address(ring, next.stage) + my_page * kPageBytes;
        const int4 at{0, 0, 0, ((2 * page + ring) * kv_heads + kv_head) * (kPageTokens / 8)};
        if (is_short) {
          if (visible > 0) copy_box(target, *half_map, at, full, policy);
        } else if (!kPaired) {
          copy_box(target, map, at, full, policy);
        } else if (my_page % 2 == blockIdx.y % 2) {
          multicast_box(target, map, at, full, policy, Sharers{kSharers}.mask());
        }
      }
    }
  }

  __device__ __forceinline__ uint32_t first_keys() const {
    await(kKeys, keys_);
    return stage_address(kKeys, keys_.stage);
  }

  __device__ __forceinline__ uint32_t keys() const {
    return kAwaitsEarly ? stage_address(kKeys, keys_.stage) : first_keys();
  }

  __device__ __forceinline__ uint32_t values() const {
    if (!kAwaitsEarly) await(kValues, values_);
    return stage_address(kValues, values_.stage);
  }

  __device__ __forceinline__ void request(bool has_next) {
    next_ = keys_;
    next_.advance(stages_);
    if (!kAwaitsEarly) return;
    await(kValues, keys_);
    if (has_next) await(kKeys, next_);
  }

  __device__ __forceinline__ void release_keys() {
    release(kKeys, keys_);
    values_ = keys_;
    keys_ = next_;
  }

  __device__ __forceinline__ void release_values() const { release(kValues, values_); }

 private:
  // Even a wait that passes takes 60 cycles. Where tiles arrive in good time, those go under the products.
  static constexpr bool kAwaitsEarly = kThreads > kWarpgroup;
  static constexpr int kSharers = kPaired ? 2 : 1;
  static constexpr int kKeys = 0;
  static constexpr int kValues = 1;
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

  static __device__ __forceinline__ void await(int ring, RingCursor at) {
    signals(ring).full[at.stage].wait(at.parity);
  }

  static __device__ __forceinline__ void release(int ring, RingCursor at) {
    signals(ring).free[at.stage].arrive_for_warp({kSharers});
  }

  int stages_;
  uint32_t ring_;
  RingCursor values_;  // Of the tile whose keys were last released.
  RingCursor keys_;
  RingCursor next_;
};

#endif

}  // namespace gorgon::cuda
