#pragma once

#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/products/add_parts.cuh"
#include "kernels/matrix.h"

// The epilogue of the GEMM for many rows. Each warp finishes 16 input rows of a tile by itself.
namespace gorgon::cuda {

inline constexpr int kBoxCols = kLineBytes / 2;
inline constexpr int kBoxBytes = 16 * kLineBytes;
inline constexpr int kWarpStagingBytes = 2 * kBoxBytes;

struct TileTarget {
  CUtensorMap map;
  Matrix out;
  bool gated;
  bool mapped;  // 16-bit and aligned, so that the copy engine can store it while the next tile runs.
};

#if GORGON_WGMMA

// Sends this warp's sums to the block that owns its rows, or there adds all parts. Returns whether it owns
// them. `owner` is that block's part, and `owning_block` its place in the cluster.
template <int kParts, int kCount>
__device__ __forceinline__ bool join_parts(float (&sums)[kCount], int part, int owner, int owning_block,
                                           uint32_t inbox, Barrier& arrived) {
  constexpr int kGroupBytes = 32 * 16;
  const auto place = [&](int slot, int group) {
    return inbox + threadIdx.x % 32 * 16 + (slot * kCount / 4 + group) * kGroupBytes;
  };
  if (part != owner) {
#pragma unroll
    for (int group = 0; group < kCount / 4; ++group)
      push_to_block(owning_block, place(slot_of_part(part, owner), group), sums + 4 * group, arrived);
    return false;
  }
  arrived.wait(0);
#pragma unroll
  for (int group = 0; group < kCount / 4; ++group) {
    Floats<4> others[kParts - 1];
#pragma unroll
    for (int slot = 0; slot < kParts - 1; ++slot)
      others[slot] = load_floats<4>(static_cast<const float*>(__cvta_shared_to_generic(place(slot, group))));
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[4 * group + i] =
          add_parts<kParts>(sums[4 * group + i], part, [&](int slot) { return others[slot].at[i]; });
  }
  return true;
}

class WarpWriter {
 public:
  __device__ WarpWriter(const TileTarget& target, uint32_t staging) : target_(target), staging_(staging) {}

  // `at` is the first weight row and the first input row.
  template <int kCount>
  __device__ __forceinline__ void write(float (&sums)[kCount], int2 at) {
    if (!target_.gated) return write_values<kCount / 4>(sums, at);
      // Groups of eight columns alternate between gates and ups.
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i)
      sums[i] = gated(sums[i / 4 * 8 + i % 4], sums[i / 4 * 8 + 4 + i % 4]);
    write_values<kCount / 8>(sums, {at.x / 2, at.y});
  }

  // Before the block gives up its shared memory.
  __device__ __forceinline__ void finish() const {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }

 private:
  template <int kGroups>
  __device__ __forceinline__ void write_values(const float* values, int2 at) {
    if constexpr (8 * kGroups >= kBoxCols) {
      if (target_.mapped && target_.out.dtype == DType::BF16)
        return write_boxes<BFloat16, kGroups>(values, at);
      if (target_.mapped) return write_boxes<half, kGroups>(values, at);
    }
    write_directly<kGroups>(values, at);
  }

  template <class Out, int kGroups>
  __device__ __forceinline__ void write_boxes(const float* values, int2 at) {
#pragma unroll
    for (int box = 0; box < ceil_div(kGroups, 8); ++box) {
      // A last box that would pass the tile's end repeats some columns instead.
      const int first = 8 * box + 8 <= kGroups ? 8 * box : kGroups - 8;
      const uint32_t buffer = staging_ + (boxes_++ % 2) * kBoxBytes;
      asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
      __syncwarp();
#pragma unroll
      for (int group = 0; group < 8; group += 2) {
        const float* eight = values + 4 * (first + group);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                         buffer + lane() % 16 * kLineBytes + ((group + lane() / 16) ^ lane() % 8) * 16),
                     "r"(pack_pair<Out>(eight[0], eight[1])), "r"(pack_pair<Out>(eight[2], eight[3])),
                     "r"(pack_pair<Out>(eight[4], eight[5])), "r"(pack_pair<Out>(eight[6], eight[7]))
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane() == 0) store_box(target_.map, {2 * (at.x + 8 * first), at.y}, buffer);
    }
  }

  template <int kGroups>
  __device__ __forceinline__ void write_directly(const float* values, int2 at) const {
    const Matrix& out = target_.out;
    const int col = at.x + lane() % 4 * 2;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = at.y + lane() / 4 + 8 * side;
      const int cols_left = row < out.rows ? out.cols - col : 0;
      std::byte* place = out.row(row) + col * size_of(out.dtype);
      const auto write = [&]<class Out>(Out) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const float* pair = values + 4 * group + 2 * side;
          Out* target = reinterpret_cast<Out*>(place) + 8 * group;
          if (8 * group + 1 < cols_left) {
            store_floats<2>(target, {{pair[0], pair[1]}});
          } else if (std::is_same_v<Out, float> && 8 * group < cols_left) {
            *target = pair[0];  // Only a vocabulary can be odd.
          }
        }
      };
      if (out.dtype == DType::F32) {
        write(float{});
      } else if (out.dtype == DType::BF16) {
        write(BFloat16{});
      } else {
        write(half{});
      }
    }
  }

  const TileTarget& target_;
  uint32_t staging_;
  uint32_t boxes_ = 0;
};

#endif

}  // namespace gorgon::cuda
