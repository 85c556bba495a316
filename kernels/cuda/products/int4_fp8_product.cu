#include <algorithm>

#include "kernels/cuda/products/int4_sums.cuh"
#include "kernels/cuda/products/product_output.cuh"
#include "kernels/cuda/products/products.h"
#include "kernels/cuda/products/weight_prefetch.cuh"
#include "kernels/cuda/tensor_map.h"

// W4A8: a GEMM of 4-bit weights and FP8 inputs, for any row count. Weights stream through a ring by TMA, and
// are widened in registers. Each part of K is summed and multiplied by the input's scale, and the parts are
// added from first to last.
namespace gorgon::cuda {
namespace {

static_assert(kStepGroups == Int4Matrix::kGroupAlignment &&
              kStepGroups * kInt4GroupBytes == kProductStepBytes);

constexpr int kStepLines = kProductStepBytes / kLineBytes;

// The widest tiles need more registers than an even share, so a whole warpgroup fetches, and gives up its
// own.
constexpr bool is_heavy(int input_rows) { return input_rows >= kTileInputs; }

// For each thread, at launch. Up to 32 rows, two warpgroups leave room for a row kernel's block.
constexpr int registers_of(int input_rows) {
  return input_rows < 32 ? 80 : input_rows == 32 ? 96 : input_rows <= kTileInputs ? 128 : 168;
}

struct Int4Fp8Args {
  CUtensorMap weight_map;
  CUtensorMap scale_map;
  CUtensorMap input_map;
  Int4Tiling tiling;
  int parts;
  int part_steps[kMaxProductSplit + 1];  // Where each part of K begins, and the last ends.
  ProductTarget target;
  WeightPrefetch prefetch;
};

#if GORGON_WGMMA

struct Signals : RingSignals {
  alignas(8) float input_scales[kInt4Warpgroups][kPairedInputs];
};

__device__ __forceinline__ void keep_four(uint64_t local, const float* sums) {
  asm volatile("st.local.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(local), "f"(sums[0]), "f"(sums[1]), "f"(sums[2]),
               "f"(sums[3])
               : "memory");
}

__device__ __forceinline__ void add_four(uint64_t local, float* sums) {
  float kept[4];
  asm volatile("ld.local.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(kept[0]), "=f"(kept[1]), "=f"(kept[2]), "=f"(kept[3])
               : "l"(local)
               : "memory");
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += kept[i];
}

template <int kRows>
class Int4Block {
 public:
  static constexpr bool kPaired = kRows == kPairedInputs;

  __device__ Int4Block(const Int4Fp8Args& args, Signals& signals)
      : args_(args), tiling_(args.tiling), signals_(signals), rings_(args.tiling) {}

  __device__ int multiplying_threads() const { return tiling_.warpgroups() * kWarpgroup; }

  __device__ void init_signals(int index) const {
    if (index < kMaxProductStages) {
      signals_.init_stage(index, multiplying_threads() / 32, kPaired ? 2 : 1);
    } else if (index == kMaxProductStages) {
      const int owned_eights = per_cluster(kEights - member() + tiling_.split - 1);
      signals_.exchanged.init(1);
      signals_.exchanged.arrive_expecting((tiling_.split - 1) * owned_eights *
                                          tiling_.exchange_group_bytes());
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void fetch_weights() const {
    const uint64_t policy = tiling_.input_tiles == 1 ? evict_first_policy() : evict_normal_policy();
    RingCursor next;
    RingCursor oldest;
    int issued = 0;
    for (int tile = first_tile(); tile < tiling_.tiles(); tile += tile_stride()) {
      const int first_row = place_of(tile).x;
      for (int step = steps().begin; step < steps().end;
           ++step, ++issued, next.advance(tiling_.weight_stages)) {
        if (issued >= tiling_.stages_in_flight && tiling_.stages_in_flight < tiling_.weight_stages) {
          signals_.weight_full[oldest.stage].wait(oldest.parity);
          oldest.advance(tiling_.weight_stages);
        }
        // From here on the ring drains only once the inputs exist, which may take a slow rank long.
        if (issued == tiling_.weight_stages) {
          if constexpr (!is_heavy(kRows)) args_.prefetch.run_until(signals_.weight_free[0], 0);
          await_earlier_kernels();
        }
        signals_.weight_free[next.stage].wait(next.parity ^ 1);
        Barrier& full = signals_.weight_full[next.stage];
        full.arrive_expecting(tiling_.weight_stage_bytes() + tiling_.scale_stage_bytes());
        copy_box(rings_.weights(next.stage), args_.weight_map, int4{0, 0, step * kStepLines, first_row / 8},
                 full, policy);
        // The next steps' scales come into L2 with these.
        copy_box(rings_.scales(next.stage), args_.scale_map, int2{step * kStepScaleBytes, first_row}, full,
                 evict_normal_policy());
      }
    }
  }

  __device__ __forceinline__ void fetch_inputs() const {
    const uint64_t policy = is_heavy(kRows) ? evict_normal_policy() : evict_last_policy();
    prefetch_map(args_.input_map);
    await_earlier_kernels();
    RingCursor next;
    for (int tile = first_tile(); tile < tiling_.tiles(); tile += tile_stride()) {
      const int first_input = place_of(tile).y;
      for (int group = steps().begin * kStepGroups; group < steps().end * kStepGroups;
           group += kInputGroups) {
        signals_.input_free[next.stage].wait(next.parity ^ 1);
        Barrier& full = signals_.input_full[next.stage];
        full.arrive_expecting(kInputGroups * kGroupInputBytes);
        const uint32_t stage = rings_.inputs(next.stage);
        if constexpr (kPaired) {
          const int half_way = static_cast<int>(blockIdx.x) % 2 * kTileInputs;
          multicast_box(stage + half_way * kLineBytes, args_.input_map,
                        int2{group * kInt4Group, first_input + half_way}, full, policy, Sharers{2}.mask());
        } else {
#pragma unroll
          for (int line = 0; line < kInputGroups; ++line) {
            copy_box(stage + line * kGroupInputBytes, args_.input_map,
                     int2{(group + line) * kInt4Group, first_input}, full, policy);
          }
        }
        next.advance(kInt4InputStages);
      }
    }
  }

  __device__ __forceinline__ void multiply_tiles() const {
    if (is_split()) asm volatile("barrier.cluster.wait;" ::: "memory");
    // A warp beyond the tile must still take part, so it repeats the first.
    Int4Summer<kRows> summer(tiling_, rings_, signals_, warp_row() < tiling_.tile_rows ? warp_row() : 0);
    await_earlier_kernels();
    for (int tile = first_tile(); tile < tiling_.tiles(); tile += tile_stride()) {
      if (is_heavy(kRows) || tile == first_tile()) bring_input_scales(place_of(tile).y);
      float sums[kSums];
      if constexpr (is_heavy(kRows)) {
        sum_parts(sums, summer);
      } else {
        sum_part(sums, member(), summer);
      }
      if (is_split()) {
        const PartExchange<kEights> exchange(tiling_, rings_.start(), member(), signals_.exchanged);
        tiling_.split == 2 ? exchange.template run<2>(sums) : exchange.template run<4>(sums);
      }
      const int2 at = place_of(tile);
      const ProductTarget& target = args_.target;
      const Range inputs{at.y + 8 * member(), min(at.y + kRows, target.out.rows)};
      const int first_row = warp_row() < tiling_.tile_rows ? at.x + warp_row() : target.weight_rows;
      TileWriter<kEights, false>(target, first_row, inputs, 8 * tiling_.split, nullptr).write(sums);
    }
  }

  __device__ bool is_split() const { return !kPaired && tiling_.split > 1; }

 private:
  static constexpr int kEights = kRows / 8;  // Of input rows. A thread has four sums for each.
  static constexpr int kSums = 4 * kEights;
  static constexpr int kInputGroups = Int4Rings<kRows>::kInputGroups;
  static constexpr int kGroupInputBytes = Int4Rings<kRows>::kGroupInputBytes;

  static __device__ int warp_row() { return uniform(static_cast<int>(threadIdx.x) / 32 * 16); }
  __device__ int member() const { return static_cast<int>(blockIdx.x) & (tiling_.split - 1); }
  __device__ int per_cluster(int count) const { return count >> (tiling_.split >> 1); }
  __device__ int first_tile() const { return per_cluster(static_cast<int>(blockIdx.x)); }
  __device__ int tile_stride() const { return per_cluster(tiling_.blocks); }
  __device__ Range parts() const { return {member(), tiling_.split > 1 ? member() + 1 : args_.parts}; }
  __device__ Range steps() const { return {args_.part_steps[parts().begin], args_.part_steps[parts().end]}; }
  __device__ float* input_scales() const { return signals_.input_scales[threadIdx.x / kWarpgroup]; }

  // The tile's first weight row and first input row.
  __device__ int2 place_of(int tile) const {
    if (!is_heavy(kRows)) return {tile * tiling_.tile_rows, 0};
    constexpr int kTogether = kPaired ? 2 : 1;
    const TileIndex index =
        banded_tile(tile / kTogether, tiling_.input_tiles, tiling_.weight_tiles / kTogether);
    return {(index.weights * kTogether + tile % kTogether) * tiling_.tile_rows, index.inputs * kRows};
  }

  // Each warpgroup has a copy, so that none waits for another.
  __device__ __forceinline__ void bring_input_scales(int first_input) const {
    const auto meet = [] {
      asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / kWarpgroup), "n"(kWarpgroup) : "memory");
    };
    const int own = static_cast<int>(threadIdx.x % kWarpgroup);
    float scales[ceil_div(kRows, kWarpgroup)];
#pragma unroll
    for (int i = 0; i < ceil_div(kRows, kWarpgroup); ++i)
      scales[i] =
          args_.target.input_scales[min(first_input + i * kWarpgroup + own, args_.target.out.rows - 1)];
    meet();  // The last tile's are read.
#pragma unroll
    for (int i = 0; i < ceil_div(kRows, kWarpgroup); ++i)
      input_scales()[i * kWarpgroup + own] = scales[i] / kInt4OperandUnit;
    meet();
  }

  __device__ __forceinline__ void sum_parts(float (&sums)[kSums], Int4Summer<kRows>& summer) const {
    alignas(16) float earlier[kSums];  // In local memory, by hand: no registers are left.
    const uint64_t kept = __cvta_generic_to_local(earlier);
#pragma unroll 1
    for (int part = parts().begin;; ++part) {
      sum_part(sums, part, summer);
      if (part > parts().begin) {
#pragma unroll
        for (int i = 0; i < kSums; i += 4) add_four(kept + i * sizeof(float), sums + i);
      }
      if (part + 1 == parts().end) return;
#pragma unroll
      for (int i = 0; i < kSums; i += 4) keep_four(kept + i * sizeof(float), sums + i);
    }
  }

  __device__ __forceinline__ void sum_part(float (&sums)[kSums], int part, Int4Summer<kRows>& summer) const {
    summer.sum(sums, args_.part_steps[part + 1] - args_.part_steps[part]);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const Floats<2> scales = load_floats<2>(input_scales() + 8 * eight + threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * eight + i] *= scales.at[i % 2];
    }
  }

  const Int4Fp8Args& args_;
  const Int4Tiling& tiling_;
  Signals& signals_;
  Int4Rings<kRows> rings_;
};

#endif

template <int kRows>
__global__ void __maxnreg__(registers_of(kRows))
    int4_fp8_kernel([[maybe_unused]] const __grid_constant__ Int4Fp8Args args) {
#if GORGON_WGMMA
  __shared__ Signals signals;
  release_next_kernel();
  const Int4Block<kRows> block(args, signals);
  const int fetcher = static_cast<int>(threadIdx.x) - block.multiplying_threads();
  if (fetcher == 0) prefetch_map(args.weight_map);
  if (fetcher == 32) prefetch_map(args.scale_map);
  if (threadIdx.x < 32) block.init_signals(static_cast<int>(threadIdx.x));
  if constexpr (Int4Block<kRows>::kPaired) {
    meet_cluster();
  } else {
    __syncthreads();
  }
  if (block.is_split()) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  if (uniform(fetcher) >= 0) {
    if constexpr (is_heavy(kRows))
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Int4Block<kRows>::kPaired ? 24 : 32));
    if (fetcher == 0) block.fetch_weights();
    if (fetcher == 32) block.fetch_inputs();
    __syncwarp();
    if (block.is_split()) asm volatile("barrier.cluster.wait;" ::: "memory");
    // The other block signals this one's barriers to the end.
    if constexpr (Int4Block<kRows>::kPaired) meet_cluster();
  } else {
    if constexpr (is_heavy(kRows))
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Int4Block<kRows>::kPaired ? 240 : 160));
    block.multiply_tiles();
    if constexpr (Int4Block<kRows>::kPaired) meet_cluster();
  }
#else
  __trap();
#endif
}

}  // namespace

void int4_fp8_product(const Queue& queue, const Int4Product& product, const Int4Tiling& tiling) {
  const Int4Matrix& weight = product.weight;
  Int4Fp8Args args{
      map_row_groups(bytes_of(weight, weight.nibbles, kInt4GroupBytes), tiling.tile_rows, kStepLines),
      map_strips(bytes_of(weight, weight.scales, sizeof(GroupScale)), tiling.tile_rows, kStepScaleBytes),
      map_lines(product.in, std::min(tiling.input_rows, kTileInputs)),
      tiling,
      product.split.parts,
      {},
      {product.out.first(product.in.rows), weight.rows, nullptr, product.in.scales, product.gated},
      WeightPrefetch(product.next_weight)};
  for (int part = 0; part < args.parts; ++part) args.part_steps[part + 1] = product.split.steps_of(part).end;
  const int threads = tiling.warpgroups() * kWarpgroup + (is_heavy(tiling.input_rows) ? kWarpgroup : 64);
  const LaunchShape shape{dim3(tiling.blocks), threads,
                          static_cast<size_t>(tiling.shared_bytes() + kSwizzleBytes), tiling.cluster()};
  with_size_for<8, 16, 32, 64, kTileInputs, kPairedInputs>(tiling.input_rows, [&](auto rows) {
    launch(queue, int4_fp8_kernel<decltype(rows)::value>, shape, args);
  });
}

}  // namespace gorgon::cuda
