#include <algorithm>

#include "kernels/cuda/products/products.h"
#include "kernels/cuda/products/tile_output.cuh"
#include "kernels/cuda/tensor_map.h"

// A GEMM for many rows, with the streaming product's bits. It is persistent and warp-specialized: one thread
// feeds a ring by TMA, and two warpgroups multiply 64 inputs each with a tile of the weight.
namespace gorgon::cuda {
namespace {

constexpr int kMultiplyingThreads = 2 * kWarpgroup;
constexpr int kMultiplyingWarps = kMultiplyingThreads / 32;
constexpr int kMaxStages = 8;
constexpr int kInputStageBytes = kTileInputs * kLineBytes;

struct TiledArgs {
  CUtensorMap weight_map;
  CUtensorMap input_map;
  TileTarget target;
  const float* weight_scales;
  const float* input_scales;
  int weight_rows;
  int part_lines[kMaxProductSplit + 1];  // Where each part of K begins, and the last ends.
  int parts;
  int input_tiles;
  int weight_tiles;
  int stages;
  int cluster;
  Sharing sharing;
};

constexpr int stage_bytes(int cols) { return kInputStageBytes + cols * kLineBytes; }
constexpr int inbox_bytes(int cols, int parts) { return (parts - 1) * 16 * cols * 4; }
// With 128 sums or more for each thread, the fetching warp is part of a warpgroup that gives up its
// registers.
constexpr bool is_heavy(int cols, bool in_turn) { return in_turn || cols > 128; }
constexpr int threads_of(int cols, bool in_turn) {
  return kMultiplyingThreads + (is_heavy(cols, in_turn) ? kWarpgroup : 32);
}

#if GORGON_WGMMA

struct Signals {
  Barrier full[kMaxStages];
  Barrier free[kMaxStages];
  Barrier exchanged[kMultiplyingWarps];
};

template <class Element, int kCols, bool kInTurn>
class TiledBlock {
 public:
  __device__ TiledBlock(const TiledArgs& args, Signals& signals)
      : args_(args),
        signals_(signals),
        shared_(aligned_dynamic_shared()),
        member_(static_cast<int>(blockIdx.x) & (args.cluster - 1)),
        parts_(shares_tile() ? Range{member_, member_ + 1} : Range{0, args.parts}) {}

  __device__ void init_signals(int index) const {
    if (index < kMaxStages) {
      signals_.full[index].init(1);
      signals_.free[index].init(kMultiplyingWarps * (is_paired() ? 2 : 1));
      signals_.exchanged[index].init(1);
      if (shares_tile()) signals_.exchanged[index].arrive_expecting(inbox_bytes(kCols, args_.parts));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void fetch() const {
    const Range lines{args_.part_lines[parts_.begin], args_.part_lines[parts_.end]};
    const bool read_once = args_.input_tiles <= (shares_weights() ? 2 : 1);
    const uint64_t weight_policy = read_once ? evict_first_policy() : evict_normal_policy();
    const uint64_t input_policy = evict_normal_policy();
    const auto fetch_rows = [&](uint32_t target, const CUtensorMap& map, int2 at, int rows, bool shared,
                                Barrier& full, uint64_t policy) {
      if (!shared) return copy_box(target, map, at, full, policy);
      const int half_way = member_ * rows / 2;
      copy_box_to_pair(target + half_way * kLineBytes, map, int2{at.x, at.y + half_way}, full, policy);
    };
    const auto fetch_weights = [&](int stage, int line, int2 at) {
      signals_.full[stage].arrive_expecting(kStageBytes);
      fetch_rows(shared_ + stage * kStageBytes + kInputStageBytes, args_.weight_map,
                 {line * kLineBytes, at.x}, kCols, shares_weights(), signals_.full[stage], weight_policy);
    };

    // Weights need not wait for earlier kernels.
    int early = min(args_.stages, lines.size());
    const int2 first = place_of(first_tile());
    for (int stage = 0; stage < early; ++stage) fetch_weights(stage, lines.begin + stage, first);
    prefetch_map(args_.input_map);
    await_earlier_kernels();

    RingCursor next;
    for (int tile = first_tile(); tile < tiles(); tile += tile_stride()) {
      const int2 at = place_of(tile);
      for (int line = lines.begin; line < lines.end; ++line, next.advance(args_.stages)) {
        if (early > 0) {
          --early;
        } else {
          signals_.free[next.stage].wait(next.parity ^ 1);
          fetch_weights(next.stage, line, at);
        }
        fetch_rows(shared_ + next.stage * kStageBytes, args_.input_map, {line * kLineBytes, at.y},
                   kTileInputs, args_.sharing == Sharing::Inputs, signals_.full[next.stage], input_policy);
      }
    }
    release_next_kernel();
  }

  __device__ __forceinline__ void multiply_tiles() const {
    const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / 32, 0);
    const uint32_t staging =
        shared_ + args_.stages * kStageBytes +
        (shares_tile() ? warp / args_.cluster * inbox_bytes(kCols, args_.parts) : warp * kWarpStagingBytes);
    WarpWriter writer(args_.target, staging);
    RingCursor cursor;
    await_earlier_kernels();
    for (int tile = first_tile(); tile < tiles(); tile += tile_stride()) {
      int2 at = place_of(tile);
      at.y += 16 * warp;
      const Scales scales = load_scales(at);
      float sums[kCols / 2];
      sum_part(sums, parts_.begin, warp, cursor);
      if constexpr (kInTurn) {
#pragma unroll 1
        for (int part = parts_.begin + 1; part < parts_.end; ++part) {
          float later[kCols / 2];
          sum_part(later, part, warp, cursor);
#pragma unroll
          for (int i = 0; i < kCols / 2; ++i) sums[i] += later[i];
        }
      }
      if constexpr (kScaled) share_scales(scales);
      if constexpr (!kInTurn && kCols <= 128) {
        const int owner = warp & (args_.cluster - 1);
        Barrier& arrived = signals_.exchanged[warp];
        if (shares_tile() && !(args_.parts == 2 ? join_parts<2>(sums, member_, owner, staging, arrived)
                                                : join_parts<4>(sums, member_, owner, staging, arrived)))
          return;
      }
      if constexpr (kScaled) scale(sums, scales);
      writer.write(sums, at);
    }
    writer.finish();
  }

  __device__ bool is_paired() const { return shares_weights() || args_.sharing == Sharing::Inputs; }

 private:
  static constexpr int kStageBytes = stage_bytes(kCols);
  static constexpr bool kScaled = std::is_same_v<Element, Float8>;

  struct Scales {
    float weight;  // Of the tile's row threadIdx.x.
    float inputs[2];
  };

  __device__ bool shares_weights() const { return args_.sharing == Sharing::Weights; }
  __device__ bool shares_tile() const { return args_.sharing == Sharing::Tile; }
  __device__ int tiles() const { return args_.input_tiles * args_.weight_tiles; }
  __device__ int first_tile() const {
    return static_cast<int>(blockIdx.x) >> (shares_tile() ? args_.cluster >> 1 : 0);
  }
  __device__ int tile_stride() const { return static_cast<int>(gridDim.x); }

  // The tile's first weight row and first input row.
  __device__ int2 place_of(int tile) const {
    const TileIndex index = banded_tile(tile, args_.input_tiles, args_.weight_tiles);
    return {index.weights * kCols, index.inputs * kTileInputs};
  }

  __device__ __forceinline__ void release(int stage) const {
    signals_.free[stage].arrive_for_warp(is_paired());
  }

  __device__ __forceinline__ void sum_part(float (&sums)[kCols / 2], int part, int warp,
                                           RingCursor& cursor) const {
    const int lines = args_.part_lines[part + 1] - args_.part_lines[part];
    int running = 0;
    int line = 0;
    // Without these zeros, and a loop that is sure to run, ptxas copies the sums in every round.
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) sums[i] = 0;
    pin(sums);
#pragma unroll 1
    do {
      const uint32_t stage = shared_ + cursor.stage * kStageBytes;
      const uint64_t inputs = tile_descriptor(stage + warp / 4 * kWarpgroupRows * kLineBytes, kSwizzleBytes);
      const uint64_t weights = tile_descriptor(stage + kInputStageBytes, kSwizzleBytes);
      signals_.full[cursor.stage].wait(cursor.parity);
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k)
        multiply(Element{}, sums, advanced(inputs, 32 * k), advanced(weights, 32 * k), true);
      commit_products();
      await_products<1>();
      if (line > 0) release(running);
      running = cursor.stage;
      cursor.advance(args_.stages);
    } while (++line < lines);
    await_products();
    pin(sums);
    release(running);
  }

  __device__ __forceinline__ Scales load_scales(int2 at) const {
    if (!kScaled) return {};
    const int input = at.y + static_cast<int>(threadIdx.x) % 32 / 4;
    const int last = args_.target.out.rows - 1;
    return {args_.weight_scales[min(at.x + static_cast<int>(threadIdx.x), args_.weight_rows - 1)],
            {args_.input_scales[min(input, last)], args_.input_scales[min(input + 8, last)]}};
  }

  static __device__ float* weight_scales() {
    __shared__ __align__(8) float scales[kMultiplyingThreads];
    return scales;
  }

  static __device__ __forceinline__ void share_scales(const Scales& scales) {
    asm volatile("bar.sync 1, %0;" ::"n"(kMultiplyingThreads) : "memory");  // The last tile's are read.
    weight_scales()[threadIdx.x] = scales.weight;
    asm volatile("bar.sync 1, %0;" ::"n"(kMultiplyingThreads) : "memory");
  }

  static __device__ __forceinline__ void scale(float (&sums)[kCols / 2], const Scales& scales) {
#pragma unroll
    for (int group = 0; group < kCols / 8; ++group) {
      const Floats<2> weights = load_floats<2>(weight_scales() + 8 * group + threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sums[4 * group + i] = sums[4 * group + i] * weights.at[i % 2] * scales.inputs[i / 2];
    }
  }

  const TiledArgs& args_;
  Signals& signals_;
  uint32_t shared_;
  int member_;  // Of the cluster.
  Range parts_;
};

#endif

template <class Element, int kCols, bool kInTurn>
__global__ void __launch_bounds__(threads_of(kCols, kInTurn), is_heavy(kCols, kInTurn) ? 1 : 2)
    tiled_kernel([[maybe_unused]] const __grid_constant__ TiledArgs args) {
#if GORGON_WGMMA
  __shared__ Signals signals;
  const TiledBlock<Element, kCols, kInTurn> block(args, signals);
  if (threadIdx.x == kMultiplyingThreads) prefetch_map(args.weight_map);
  if (threadIdx.x < 32) block.init_signals(static_cast<int>(threadIdx.x));
  if (args.cluster > 1) {
    meet_cluster();
  } else {
    __syncthreads();
  }
  if (__shfl_sync(kWholeWarp, threadIdx.x, 0) >= kMultiplyingThreads) {
    if constexpr (is_heavy(kCols, kInTurn)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == kMultiplyingThreads) block.fetch();
    __syncwarp();
    // The other block signals this one's barriers to the end.
    if (block.is_paired()) meet_cluster();
  } else {
    if constexpr (is_heavy(kCols, kInTurn)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    block.multiply_tiles();
    if (block.is_paired()) meet_cluster();
  }
#else
  __trap();
#endif
}

template <class Element>
auto kernel_for(const TileGrid& grid) {
  if (grid.in_turn) {
    return grid.cols == 128   ? tiled_kernel<Element, 128, true>
           : grid.cols == 176 ? tiled_kernel<Element, 176, true>
                              : tiled_kernel<Element, 192, true>;
  }
  return grid.cols == 64    ? tiled_kernel<Element, 64, false>
         : grid.cols == 128 ? tiled_kernel<Element, 128, false>
                            : tiled_kernel<Element, 256, false>;
}

TileTarget target_of(const Product& product) {
  Matrix out = product.out.first(product.in.rows);
  out.cols = product.gated ? product.weight.rows / 2 : product.weight.rows;
  const bool mapped = is_16_bit(out.dtype) &&
                      (reinterpret_cast<uintptr_t>(out.data) | out.row_bytes() | 2 * out.cols) % 16 == 0;
  return {mapped ? map_lines(out, 16) : CUtensorMap{}, out, product.gated, mapped};
}

}  // namespace

void tiled_product(const Queue& queue, const Product& product, const TileGrid& grid) {
  constexpr int kSharedBudget = 224 << 10;
  const int weight_users = grid.sharing == Sharing::Weights ? 2 : 1;
  const int input_users = grid.sharing == Sharing::Inputs ? 2 : 1;
  const bool split = grid.sharing == Sharing::Tile;
  const int parts = product.split.parts;
  const int ending_bytes = split ? kMultiplyingWarps / parts * inbox_bytes(grid.cols, parts)
                                 : kMultiplyingWarps * kWarpStagingBytes;
  // Narrow tiles leave room for the small kernels that wait beside them.
  const int budget = kSharedBudget - (grid.cols <= 128 ? 8 << 10 : 0) - ending_bytes;
  TiledArgs args{.weight_map = map_lines(product.weight, grid.cols / weight_users, true),
                 .input_map = map_lines(product.in, kTileInputs / input_users),
                 .target = target_of(product),
                 .weight_scales = product.weight.scales,
                 .input_scales = product.in.scales,
                 .weight_rows = product.weight.rows,
                 .part_lines = {},
                 .parts = parts,
                 .input_tiles = round_up(ceil_div(product.in.rows, kTileInputs), weight_users),
                 .weight_tiles = round_up(ceil_div(product.weight.rows, grid.cols), input_users),
                 .stages = std::min(budget / stage_bytes(grid.cols), kMaxStages),
                 .cluster = split ? parts : weight_users * input_users,
                 .sharing = grid.sharing};
  for (int part = 0; part < parts; ++part)
    args.part_lines[part + 1] = product.split.steps_of(part).end * (kProductStepBytes / kLineBytes);
  const int tiles = args.input_tiles * args.weight_tiles;
  const int blocks = split ? tiles * parts : std::min(tiles, queue.multiprocessors / 2 * 2);
  const LaunchShape shape{
      dim3(blocks), threads_of(grid.cols, grid.in_turn),
      static_cast<size_t>(args.stages * stage_bytes(grid.cols) + ending_bytes + kSwizzleBytes), args.cluster};
  if (product.weight.dtype == DType::FP8) return launch(queue, kernel_for<Float8>(grid), shape, args);
  with_16_bit_type(product.weight.dtype,
                   [&]<class Element>(Element) { launch(queue, kernel_for<Element>(grid), shape, args); });
}

}  // namespace gorgon::cuda
