#pragma once

#include "kernels/attention_args.h"
#include "kernels/cuda/bulk_copy.cuh"

namespace gorgon::cuda {

// Brings each sequence's latest full pages into L2. A large batch's attention is bound by the memory, which
// the product before it leaves half idle.
class KvPrefetch {
 public:
  explicit KvPrefetch(const KvReads& reads)
      : reads_(reads),
        piece_bytes_(2 * kPageTokens * reads.kv.head_dim * size_of(reads.kv.dtype)),
        pieces_(reads.segment_count == 0 ? 0 : kMostBytes / piece_bytes_) {}

#if GORGON_WGMMA
  // For one warp of each block. A burst would hold up the product's own loads, so it keeps to a pace.
  __device__ __forceinline__ void run_until(Barrier& ended) const {
    const int blocks = static_cast<int>(gridDim.x);
    uint32_t start = 0;
    for (int first = static_cast<int>(blockIdx.x); first < pieces_; first += 32 * blocks) {
      const std::byte* mine = locate(first + lane() * blocks);
      if (first < blocks) {
        await_earlier_kernels();
        start = clock();
      }
#pragma unroll 1
      for (int turn = 0; turn < 32 && first + turn * blocks < pieces_; ++turn) {
        const auto due = static_cast<uint32_t>((first + turn * blocks) * piece_bytes_ / kBytesPerCycle);
        while (!ended.has_passed(0) && static_cast<uint32_t>(clock()) - start < due) __nanosleep(50);
        if (ended.has_passed(0)) return;
        if (lane() == turn && mine != nullptr) prefetch_bytes(mine, piece_bytes_);
      }
    }
  }
#endif

 private:
  static constexpr int kMostBytes = 24 << 20;
  static constexpr int kBytesPerCycle = 740;  // Of all blocks together.

  // A page has a piece for each KV head.
  __device__ __forceinline__ const std::byte* locate(int piece) const {
    const SegmentInfo& segment = reads_.segments[piece % reads_.segment_count];
    const int within = piece / reads_.segment_count;
    const int page = segment.kv_length / kPageTokens - 1 - within / reads_.kv.kv_heads;
    if (segment.rows == 0 || page < 0) return nullptr;
    const int64_t index =
        static_cast<int64_t>(segment.pages[page]) * reads_.kv.kv_heads + within % reads_.kv.kv_heads;
    return static_cast<const std::byte*>(reads_.kv.data) + index * piece_bytes_;
  }

  KvReads reads_;
  int piece_bytes_ = 0;
  int pieces_ = 0;
};

}  // namespace gorgon::cuda
