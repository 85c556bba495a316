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
  int input_groups;  // Of the tiles that one cluster takes together.
  int weight_groups;
  int stages;
  // A cluster has 2^split_bits teams, one for each part of K. A team has 2^twin_bits groups with the same
  // inputs, each of 2^sharer_bits blocks with the same weights.
  int split_bits;
  int twin_bits;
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
        member_(static_cast<int>(blockIdx.x) & ((1 << team_bits()) - 1)),
        part_(static_cast<int>(blockIdx.x) >> team_bits() & ((1 << args.split_bits) - 1)),
        end_part_(shares_tile() ? part_ + 1 : args.parts) {}

  __device__ void init_signals(int index) const {
    if (index < kMaxStages) {
      signals_.full[index].init(1);
      signals_.free[index].init(kMultiplyingWarps * team().count);
      signals_.exchanged[index].init(1);
      if (shares_tile()) signals_.exchanged[index].arrive_expecting(inbox_bytes(kCols, args_.parts));
    }
    if (index == kMaxStages) signals_.ended.init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ __forceinline__ void fetch_weights() const {
    const uint64_t policy = args_.input_groups == 1 ? evict_first_policy() : evict_normal_policy();
    const int first_row = sharer() * (kCols >> args_.sharer_bits);
    const uint16_t sharers = Sharers{1 << args_.sharer_bits, team().first + member_ - sharer()}.mask();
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
        multicast_box(target, args_.weight_map, box, full, policy, sharers);
      }
    });
    release_next_kernel();
    // The other blocks signal this one's barriers to the end.
    for (int stage = 0; team_bits() > 0 && stage < args_.stages; ++stage, next.advance(args_.stages))
      signals_.free[next.stage].wait(next.parity ^ 1);
  }

  __device__ __forceinline__ void fetch_inputs() const {
    const uint64_t policy = evict_normal_policy();
    const int first_row = twin() * kTileInputs / 2;
    const auto twins =
        static_cast<uint16_t>((1 | 1 << (1 << args_.sharer_bits)) << (team().first + sharer()));
    await_earlier_kernels();
    for_each_stage([&](RingCursor at, int byte, int2 place) {
      signals_.free[at.stage].wait(at.parity ^ 1);
      const uint32_t target = shared_ + at.stage * kStageBytes + first_row * kLineBytes;
      const int2 box{byte, place.y + first_row};
      if (args_.twin_bits == 0) {
        copy_box(target, args_.input_map, box, signals_.full[at.stage], policy);
      } else {
        multicast_box(target, args_.input_map, box, signals_.full[at.stage], policy, twins);
      }
    });
  }

  __device__ __forceinline__ void multiply_tiles() const {
    const int warp = uniform(static_cast<int>(threadIdx.x) / 32);
    const uint32_t staging = shared_ + args_.stages * kStageBytes +
                             (shares_tile() ? (warp >> args_.split_bits) * inbox_bytes(kCols, args_.parts)
                                            : warp * kWarpStagingBytes);
    WarpWriter writer(args_.target, staging);
    const StageFreer freer(signals_.free, team().first + lane() % team().count, lane() < team().count);
    RingCursor cursor;
    await_earlier_kernels();
    for (int tile = first_tile(); tile < tiles(); tile += tile_stride()) {
      int2 at = place_of(tile);
      const bool has_inputs = at.y + warp / 4 * kWarpgroupRows < args_.target.out.rows;
      at.y += 16 * warp;
      const Scales scales = load_scales(at);
      if (!has_inputs) {
        pass_tile(cursor, freer);
        if constexpr (kScaled) share_scales(scales);
        continue;
      }
      float sums[kCols / 2];
      sum_part(sums, part_, warp, cursor, freer);
      if constexpr (kInTurn) {
#pragma unroll 1
        for (int part = part_ + 1; part < end_part_; ++part) {
          float later[kCols / 2];
          sum_part(later, part, warp, cursor, freer);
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

  __device__ int team_bits() const { return args_.twin_bits + args_.sharer_bits; }
  __device__ Sharers team() const { return {1 << team_bits(), shares_tile() ? part_ << team_bits() : 0}; }
  __device__ int sharer() const { return member_ & ((1 << args_.sharer_bits) - 1); }
  __device__ int twin() const { return member_ >> args_.sharer_bits; }
  __device__ bool shares_tile() const { return args_.split_bits > 0; }
  // These count a cluster's tiles as one.
  __device__ int tiles() const { return args_.input_groups * args_.weight_groups; }
  __device__ int first_tile() const {
    return static_cast<int>(blockIdx.x) >> (team_bits() + args_.split_bits);
  }
  __device__ int tile_stride() const {
    return static_cast<int>(gridDim.x) >> (team_bits() + args_.split_bits);
  }

  // The first weight row and first input row of this block's part of it.
  __device__ int2 place_of(int tile) const {
    const TileIndex index =
        banded_tile(tile, args_.input_groups, args_.weight_groups, kBandTiles >> args_.sharer_bits);
    return {(index.weights << args_.twin_bits | twin()) * kCols,
            (index.inputs << args_.sharer_bits | sharer()) * kTileInputs};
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

  // Multiplying zeros would take power from the other warpgroup.
  __device__ __forceinline__ void pass_tile(RingCursor& cursor, StageFreer freer) const {
#pragma unroll 1
    for (int line = args_.part_lines[part_]; line < args_.part_lines[end_part_]; ++line) {
      signals_.full[cursor.stage].wait(cursor.parity);
      freer.free(cursor.stage);
      cursor.advance(args_.stages);
    }
  }

  // Halfway through a line, it frees the stage before and looks whether the next has come.
  __device__ __forceinline__ void sum_part(float (&sums)[kCols / 2], int part, int warp, RingCursor& cursor,
                                           StageFreer freer) const {
    const int lines = args_.part_lines[part + 1] - args_.part_lines[part];
    Barrier* const full =
        static_cast<Barrier*>(__cvta_shared_to_generic(uniform(shared_address(signals_.full))));
    int running = StageFreer::kNoStage;
    bool arrived = false;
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
      if (!arrived) full[cursor.stage].wait(cursor.parity);
      const auto multiply_half = [&](int first) {
#pragma unroll
        for (int k = first; k < first + 2; ++k)
          multiply(Element{}, sums, advanced(inputs, 32 * k), advanced(weights, 32 * k), true);
        commit_products();
      };
      begin_products();
      multiply_half(0);
      const int stage_at_hand = cursor.stage;
      cursor.advance(args_.stages);
      await_products<1>();
      freer.free(running);
      arrived = full[cursor.stage].has_passed(cursor.parity);
      multiply_half(2);
      running = stage_at_hand;
    } while (++line < lines);
    await_products();
    pin(sums);
    freer.free(running);
  }

  __device__ __forceinline__ bool join(float (&sums)[kCols / 2], int warp, uint32_t inbox) const {
    const int owner = warp & (args_.parts - 1);
    const int owning_block = owner << team_bits() | member_;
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
  int member_;  // Of its team.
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
  if (args.sharer_bits + args.twin_bits + args.split_bits > 0) {
    greet_cluster();
  } else {
    __syncthreads();
  }
  if (uniform(fetcher) >= 0) {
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

template <int... kCols, class Body>
void with_width(Widths<kCols...>, int cols, Body body) {
  with_size_for<kCols...>(cols, body);
}

template <class Element>
auto kernel_for(const TileGrid& grid) {
  void (*kernel)(TiledArgs) = nullptr;
  if (grid.parts == PartsBy::Turns) {
    with_width(kWidthsInTurn, grid.cols, [&](auto cols) { kernel = tiled_kernel<Element, cols(), true>; });
  } else {
    with_width(kWidths, grid.cols, [&](auto cols) { kernel = tiled_kernel<Element, cols(), false>; });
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

BlockRoom find_block_room(const Queue& queue) {
  constexpr int kMostOfAMultiprocessor = 200 << 10;
  return {queue.multiprocessors / 2 * 2,
          resident_blocks(reinterpret_cast<const void*>(tiled_kernel<Float8, 64, false>),
                          {4, threads_of(64, false), kMostOfAMultiprocessor, 4})};
}

void tiled_product(const Queue& queue, const Product& product, const TileGrid& grid, BlockRoom room) {
  constexpr int kSharedBudget = 224 << 10;
  const bool split = grid.parts == PartsBy::Blocks;
  const bool in_turn = grid.parts == PartsBy::Turns;
  const int parts = product.split.parts;
  const int cluster = grid.cluster(parts);
  const TileTarget target = target_of(product);
  const int staging_bytes = target.mapped ? kMultiplyingWarps * kWarpStagingBytes : 0;
  const int ending_bytes = split ? kMultiplyingWarps / parts * inbox_bytes(grid.cols, parts) : staging_bytes;
  const int budget = kSharedBudget - (is_heavy(grid.cols, in_turn) ? 0 : 8 << 10) - ending_bytes;
  TiledArgs args{.weight_map = map_lines(product.weight, grid.cols / grid.sharers, true),
                 .input_map = map_lines(product.in, kTileInputs / grid.twins),
                 .target = target,
                 .weight_scales = product.weight.scales,
                 .input_scales = product.in.scales,
                 .weight_rows = product.weight.rows,
                 .part_lines = {},
                 .parts = parts,
                 .input_groups = ceil_div(product.in.rows, kTileInputs * grid.sharers),
                 .weight_groups = ceil_div(product.weight.rows, grid.cols * grid.twins),
                 .stages = std::min(budget / stage_bytes(grid.cols), kMaxStages),
                 .split_bits = split ? parts / 2 : 0,
                 .twin_bits = grid.twins / 2,
                 .sharer_bits = grid.sharers / 2,
                 .next_kv = KvPrefetch(product.next_kv)};
  for (int part = 0; part < parts; ++part)
    args.part_lines[part + 1] = product.split.steps_of(part).end * (kProductStepBytes / kLineBytes);
  const int wanted = args.input_groups * args.weight_groups * cluster;
  const int blocks = split ? wanted : std::min(wanted, room.at_once(cluster));
  const LaunchShape shape{
      dim3(blocks), threads_of(grid.cols, in_turn),
      static_cast<size_t>(args.stages * stage_bytes(grid.cols) + ending_bytes + kSwizzleBytes),
      static_cast<unsigned>(cluster)};
  if (product.weight.dtype == DType::FP8) return launch(queue, kernel_for<Float8>(grid), shape, args);
  with_16_bit_type(product.weight.dtype,
                   [&]<class Element>(Element) { launch(queue, kernel_for<Element>(grid), shape, args); });
}

}  // namespace gorgon::cuda
