#include <algorithm>

#include "kernels/cuda/products/kv_prefetch.cuh"
#include "kernels/cuda/products/products.h"
#include "kernels/cuda/products/tile_output.cuh"
#include "kernels/cuda/tensor_map.h"

// A GEMM for many rows, with the streaming product's bits. It is persistent and warp-specialized: two threads
// feed a ring by TMA, and two warpgroups multiply 64 inputs each with a tile of the weight.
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
  // A cluster has 2^split_bits groups, one for each part of K, of 2^sharer_bits blocks that share weights.
  int split_bits;
  int sharer_bits;
  KvPrefetch next_kv;
};

constexpr int stage_bytes(int cols) { return kInputStageBytes + cols * kLineBytes; }
constexpr int inbox_bytes(int cols, int parts) { return (parts - 1) * 16 * cols * 4; }
// With many sums for each thread, the fetching warps are part of a warpgroup that gives up its registers.
// Other blocks leave room for the small kernels that wait beside them.
constexpr bool is_heavy(int cols, bool in_turn) { return in_turn || cols > 144; }
constexpr int registers_of(int cols, bool in_turn) {
  return is_heavy(cols, in_turn) ? 168 : cols > 128 ? 120 : 96;
}
constexpr int threads_of(int cols, bool in_turn) {
  return kMultiplyingThreads + (is_heavy(cols, in_turn) ? kWarpgroup : 3 * 32);  // Weights, inputs and KV.
}

#if GORGON_WGMMA

struct Signals {
  Barrier full[kMaxStages];
  Barrier free[kMaxStages];
  Barrier exchanged[kMultiplyingWarps];
  Barrier ended;
};

template <class Element, int kCols, bool kInTurn>
class TiledBlock {
 public:
  __device__ TiledBlock(const TiledArgs& args, Signals& signals)
      : args_(args),
        signals_(signals),
        shared_(aligned_dynamic_shared()),
        member_(static_cast<int>(blockIdx.x) & ((1 << args.sharer_bits) - 1)),
        part_(static_cast<int>(blockIdx.x) >> args.sharer_bits & ((1 << args.split_bits) - 1)),
        end_part_(shares_tile() ? part_ + 1 : args.parts) {}

  __device__ void init_signals(int index) const {
    if (index < kMaxStages) {
      signals_.full[index].init(1);
      signals_.free[index].init(kMultiplyingWarps * sharers().count);
      signals_.exchanged[index].init(1);
      if (shares_tile()) signals_.exchanged[index].arrive_expecting(inbox_bytes(kCols, args_.parts));
    }
    if (index == kMaxStages) signals_.ended.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void fetch_weights() const {
    const uint64_t policy =
        args_.input_tiles <= sharers().count ? evict_first_policy() : evict_normal_policy();
    const int first_row = member_ * (kCols >> args_.sharer_bits);
    int issued = 0;
    RingCursor next = for_each_stage([&](RingCursor at, int byte, int2 place) {
      // From here on the ring drains only once the inputs exist, which may take a slow rank long.
      if (issued++ == args_.stages) await_earlier_kernels();
      signals_.free[at.stage].wait(at.parity ^ 1);
      Barrier& full = signals_.full[at.stage];
      full.arrive_expecting(kStageBytes);
      const uint32_t target = shared_ + at.stage * kStageBytes + kInputStageBytes + first_row * kLineBytes;
      const int2 box{byte, place.x + first_row};
      if (args_.sharer_bits == 0) {
        copy_box(target, args_.weight_map, box, full, policy);
      } else {
        multicast_box(target, args_.weight_map, box, full, policy, sharers());
      }
    });
    release_next_kernel();
    // The other blocks signal this one's barriers to the end.
    for (int stage = 0; args_.sharer_bits > 0 && stage < args_.stages; ++stage, next.advance(args_.stages))
      signals_.free[next.stage].wait(next.parity ^ 1);
  }

  __device__ __forceinline__ void fetch_inputs() const {
    const uint64_t policy = evict_normal_policy();
    await_earlier_kernels();
    for_each_stage([&](RingCursor at, int byte, int2 place) {
      signals_.free[at.stage].wait(at.parity ^ 1);
      copy_box(shared_ + at.stage * kStageBytes, args_.input_map, int2{byte, place.y},
               signals_.full[at.stage], policy);
    });
  }

  __device__ __forceinline__ void multiply_tiles() const {
    const int warp = __shfl_sync(kWholeWarp, static_cast<int>(threadIdx.x) / 32, 0);
    const uint32_t staging = shared_ + args_.stages * kStageBytes +
                             (shares_tile() ? (warp >> args_.split_bits) * inbox_bytes(kCols, args_.parts)
                                            : warp * kWarpStagingBytes);
    WarpWriter writer(args_.target, staging);
    RingCursor cursor;
    await_earlier_kernels();
    for (int tile = first_tile(); tile < tiles(); tile += tile_stride()) {
      int2 at = place_of(tile);
      at.y += 16 * warp;
      const Scales scales = load_scales(at);
      float sums[kCols / 2];
      sum_part(sums, part_, warp, cursor);
      if constexpr (kInTurn) {
#pragma unroll 1
        for (int part = part_ + 1; part < end_part_; ++part) {
          float later[kCols / 2];
          sum_part(later, part, warp, cursor);
#pragma unroll
          for (int i = 0; i < kCols / 2; ++i) sums[i] += later[i];
        }
      }
      if constexpr (kScaled) share_scales(scales);
      if constexpr (!kInTurn && kCols <= kWidestSharedTile) {
        if (shares_tile() && !join(sums, warp, staging)) return;
      }
      if constexpr (kScaled) scale(sums, scales);
      writer.write(sums, at);
    }
    writer.finish();
  }

 private:
  static constexpr int kStageBytes = stage_bytes(kCols);
  static constexpr bool kScaled = std::is_same_v<Element, Float8>;

  struct Scales {
    float weight;  // Of the tile's row threadIdx.x.
    float inputs[2];
  };

  __device__ Sharers sharers() const {
    return {1 << args_.sharer_bits, shares_tile() ? part_ << args_.sharer_bits : 0};
  }
  __device__ bool shares_tile() const { return args_.split_bits > 0; }
  __device__ int tiles() const { return args_.input_tiles * args_.weight_tiles; }
  __device__ int first_tile() const {
    return static_cast<int>(blockIdx.x) >> (args_.sharer_bits + args_.split_bits) << args_.sharer_bits |
           member_;
  }
  __device__ int tile_stride() const { return static_cast<int>(gridDim.x); }

  // The tile's first weight row and first input row.
  __device__ int2 place_of(int tile) const {
    const TileIndex index = banded_tile(tile, args_.input_tiles, args_.weight_tiles);
    return {index.weights * kCols, index.inputs * kTileInputs};
  }

  // Calls visit(stage, byte of K, place_of() its tile), and returns the stage after the last.
  template <class Visit>
  __device__ __forceinline__ RingCursor for_each_stage(Visit visit) const {
    RingCursor next;
    for (int tile = first_tile(); tile < tiles(); tile += tile_stride()) {
      const int2 place = place_of(tile);
      for (int line = args_.part_lines[part_]; line < args_.part_lines[end_part_];
           ++line, next.advance(args_.stages))
        visit(next, line * kLineBytes, place);
    }
    return next;
  }

  __device__ __forceinline__ void release(int stage) const {
    signals_.free[stage].arrive_for_warp(sharers());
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

  __device__ __forceinline__ bool join(float (&sums)[kCols / 2], int warp, uint32_t inbox) const {
    const int owner = warp & (args_.parts - 1);
    const int owning_block = owner << args_.sharer_bits | member_;
    Barrier& arrived = signals_.exchanged[warp];
    if constexpr (kCols <= kWidestTileOfFour) {
      if (args_.parts == 4) return join_parts<4>(sums, part_, owner, owning_block, inbox, arrived);
    }
    return join_parts<2>(sums, part_, owner, owning_block, inbox, arrived);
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
  int member_;  // Of its sharers.
  int part_;    // The first that it sums.
  int end_part_;
};

#endif

template <class Element, int kCols, bool kInTurn>
__global__ void __maxnreg__(registers_of(kCols, kInTurn))
    tiled_kernel([[maybe_unused]] const __grid_constant__ TiledArgs args) {
#if GORGON_WGMMA
  __shared__ Signals signals;
  const TiledBlock<Element, kCols, kInTurn> block(args, signals);
  const int fetcher = static_cast<int>(threadIdx.x) - kMultiplyingThreads;
  if (fetcher == 0) prefetch_map(args.weight_map);
  if (fetcher == 32) prefetch_map(args.input_map);
  if (threadIdx.x < 32) block.init_signals(static_cast<int>(threadIdx.x));
  if (args.sharer_bits + args.split_bits > 0) {
    greet_cluster();
  } else {
    __syncthreads();
  }
  if (__shfl_sync(kWholeWarp, fetcher, 0) >= 0) {
    if constexpr (is_heavy(kCols, kInTurn)) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (fetcher == 0) block.fetch_weights();
    if (fetcher == 32) block.fetch_inputs();
    if (fetcher / 32 == 2) args.next_kv.run_until(signals.ended);
  } else {
    if constexpr (is_heavy(kCols, kInTurn)) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    block.multiply_tiles();
    if (threadIdx.x == 0) signals.ended.arrive();
  }
#else
  __trap();
#endif
}

template <class Element>
auto kernel_for(const TileGrid& grid) {
  void (*kernel)(TiledArgs) = nullptr;
  if (grid.parts == PartsBy::Turns) {
    with_size_for<128, 144, 160, 176, 192>(grid.cols,
                                           [&](auto cols) { kernel = tiled_kernel<Element, cols(), true>; });
  } else {
    with_size_for<64, 128, 144, 224, 256>(grid.cols,
                                          [&](auto cols) { kernel = tiled_kernel<Element, cols(), false>; });
  }
  return kernel;
}

TileTarget target_of(const Product& product) {
  Matrix out = product.out.first(product.in.rows);
  out.cols = product.gated ? product.weight.rows / 2 : product.weight.rows;
  const bool mapped = is_16_bit(out.dtype) &&
                      (reinterpret_cast<uintptr_t>(out.data) | out.row_bytes() | 2 * out.cols) % 16 == 0;
  return {mapped ? map_lines(out, 16) : CUtensorMap{}, out, product.gated, mapped};
}

}  // namespace

int blocks_in_clusters_of_four() {
  constexpr int kMostOfAMultiprocessor = 200 << 10;
  return resident_blocks(reinterpret_cast<const void*>(tiled_kernel<Float8, 64, false>),
                         {4, threads_of(64, false), kMostOfAMultiprocessor, 4});
}

void tiled_product(const Queue& queue, const Product& product, const TileGrid& grid) {
  constexpr int kSharedBudget = 224 << 10;
  const bool split = grid.parts == PartsBy::Blocks;
  const bool in_turn = grid.parts == PartsBy::Turns;
  const int parts = product.split.parts;
  const int ending_bytes = split ? kMultiplyingWarps / parts * inbox_bytes(grid.cols, parts)
                                 : kMultiplyingWarps * kWarpStagingBytes;
  const int budget = kSharedBudget - (is_heavy(grid.cols, in_turn) ? 0 : 8 << 10) - ending_bytes;
  TiledArgs args{.weight_map = map_lines(product.weight, grid.cols / grid.sharers, true),
                 .input_map = map_lines(product.in, kTileInputs),
                 .target = target_of(product),
                 .weight_scales = product.weight.scales,
                 .input_scales = product.in.scales,
                 .weight_rows = product.weight.rows,
                 .part_lines = {},
                 .parts = parts,
                 .input_tiles = round_up(ceil_div(product.in.rows, kTileInputs), grid.sharers),
                 .weight_tiles = ceil_div(product.weight.rows, grid.cols),
                 .stages = std::min(budget / stage_bytes(grid.cols), kMaxStages),
                 .split_bits = split ? parts / 2 : 0,
                 .sharer_bits = grid.sharers / 2,
                 .next_kv = KvPrefetch(product.next_kv)};
  for (int part = 0; part < parts; ++part)
    args.part_lines[part + 1] = product.split.steps_of(part).end * (kProductStepBytes / kLineBytes);
  const int tiles = args.input_tiles * args.weight_tiles;
  const int blocks = split              ? tiles * parts
                     : grid.sharers > 2 ? tiles
                                        : std::min(tiles, queue.multiprocessors / 2 * 2);
  const LaunchShape shape{
      dim3(blocks), threads_of(grid.cols, in_turn),
      static_cast<size_t>(args.stages * stage_bytes(grid.cols) + ending_bytes + kSwizzleBytes),
      1U << (args.sharer_bits + args.split_bits)};
  if (product.weight.dtype == DType::FP8) return launch(queue, kernel_for<Float8>(grid), shape, args);
  with_16_bit_type(product.weight.dtype,
                   [&]<class Element>(Element) { launch(queue, kernel_for<Element>(grid), shape, args); });
}

}  // namespace gorgon::cuda
