#include <algorithm>

#include "kernels/cuda/products/kv_prefetch.cuh"
#include "kernels/cuda/products/product_output.cuh"
#include "kernels/cuda/products/products.h"
#include "kernels/cuda/products/ring_signals.cuh"
#include "kernels/cuda/products/weight_prefetch.cuh"
#include "kernels/cuda/tensor_map.h"

// A GEMM for few rows (wgmma, TMA, split-K over a cluster), where time is the weights' trip from memory. The
// weights take the tensor cores' 64-row side, and stream through a ring in shared memory that starts to fill
// while earlier kernels still run. One warp fetches weights, one fetches inputs, and the rest multiply.
namespace gorgon::cuda {
namespace {

constexpr int kStepLines = kProductStepBytes / kLineBytes;

// With fewer rows, the memory is busy with the product's own weights.
constexpr bool prefetches_kv(int rows) { return rows > 64; }
constexpr int fetching_threads(int rows) { return 32 * (prefetches_kv(rows) ? 3 : 2); }

struct ProductArgs {
  CUtensorMap weight_map;
  CUtensorMap input_map;
  ProductTiling tiling;
  Range steps[kMaxProductSplit];  // Of each block in a cluster.
  ProductTarget target;
  WeightPrefetch prefetch;
  KvPrefetch next_kv;
};

#if GORGON_WGMMA

struct Signals : RingSignals {
  Barrier ended;
  alignas(8) float input_scales[kStreamedRows];
};

template <class Element, int kRows>
class ProductBlock {
 public:
  __device__ ProductBlock(const ProductArgs& args, Signals& signals)
      : args_(args),
        tiling_(args.tiling),
        signals_(signals),
        shared_(aligned_dynamic_shared()),
        part_(static_cast<int>(blockIdx.x) & (tiling_.split - 1)),
        steps_(args.steps[part_]) {}

  __device__ void init_signals(int index) const {
    if (index < kMaxProductStages) {
      signals_.init_stage(index, multiplying_threads() / 32);
    } else if (index == kMaxProductStages) {
      const int owned_groups = per_cluster(kGroups - part_ + tiling_.split - 1);
      if (prefetches_kv(kRows)) signals_.ended.init(1);
      signals_.exchanged.init(1);
      signals_.exchanged.arrive_expecting((tiling_.split - 1) * owned_groups *
                                          tiling_.exchange_group_bytes());
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ int multiplying_threads() const { return tiling_.warpgroups() * kWarpgroup; }

  __device__ void fetch_weights() const {
    const uint64_t policy = evict_first_policy();
    RingCursor next;
    RingCursor oldest;
    int issued = 0;
    for (int tile = first_tile(); tile < tiling_.tiles; tile += tile_stride()) {
      for (int step = steps_.begin; step < steps_.end; step += tiling_.steps_per_stage, ++issued) {
        if (issued >= tiling_.stages_in_flight && tiling_.stages_in_flight < tiling_.weight_stages) {
          signals_.weight_full[oldest.stage].wait(oldest.parity);
          oldest.advance(tiling_.weight_stages);
        }
        // From here on the ring drains only once the inputs exist, which may take a slow rank long.
        if (issued == tiling_.weight_stages) await_earlier_kernels();
        if (issued >= tiling_.weight_stages) signals_.weight_free[next.stage].wait(next.parity ^ 1);
        Barrier& full = signals_.weight_full[next.stage];
        full.arrive_expecting(tiling_.weight_stage_bytes());
        copy_box(shared_ + next.stage * tiling_.weight_stage_bytes(), args_.weight_map,
                 int4{0, 0, step * kStepLines, tile * tiling_.tile_rows / 8}, full, policy);
        next.advance(tiling_.weight_stages);
      }
    }
    if (args_.prefetch.is_empty()) return;
    const int last = (next.stage == 0 ? tiling_.weight_stages : next.stage) - 1;
    const int parity = next.stage == 0 ? next.parity ^ 1 : next.parity;
    signals_.weight_full[last].wait(parity);
    args_.prefetch.run_until(signals_.weight_free[last], parity);
  }

  __device__ void fetch_inputs() const {
    const uint64_t policy = evict_last_policy();
    prefetch_map(args_.input_map);
    await_earlier_kernels();
    RingCursor next;
    for (int tile = first_tile(); tile < tiling_.tiles; tile += tile_stride()) {
      for (int step = steps_.begin; step < steps_.end; ++step) {
        signals_.input_free[next.stage].wait(next.parity ^ 1);
        Barrier& full = signals_.input_full[next.stage];
        full.arrive_expecting(kRows * kProductStepBytes);
#pragma unroll
        for (int line = 0; line < kStepLines; ++line) {
          copy_box(input_stage(next.stage) + line * kRows * kLineBytes, args_.input_map,
                   int2{step * kProductStepBytes + line * kLineBytes, 0}, full, policy);
        }
        next.advance(tiling_.input_stages);
      }
    }
  }

  __device__ __forceinline__ void multiply_tiles() const {
    const PartExchange<kGroups> exchange(tiling_, shared_, part_, signals_.exchanged);
    if (tiling_.split > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    const ProductTarget& target = args_.target;
    const Range inputs{8 * part_, target.out.rows};
    const int warp_row = uniform(threadIdx.x / 32 * 16);
    RingCursor weight_cursor;
    RingCursor input_cursor;
    for (int tile = first_tile(); tile < tiling_.tiles; tile += tile_stride()) {
      const TileWriter<kGroups, kScaled> writer(
          target, warp_row < tiling_.tile_rows ? tile * tiling_.tile_rows + warp_row : target.weight_rows,
          inputs, 8 * tiling_.split, signals_.input_scales + 8 * part_);
      await_earlier_kernels();
      const bool brings_scales = kScaled && tile == first_tile();
      const int scaled_input = static_cast<int>(threadIdx.x);
      const float input_scale =
          brings_scales && scaled_input < inputs.end ? target.input_scales[scaled_input] : 1;

      float sums[4 * kGroups] = {};
      sum_steps(sums, weight_cursor, input_cursor);
      if (brings_scales && threadIdx.x < kRows) signals_.input_scales[threadIdx.x] = input_scale;
      if (tiling_.split == 2) exchange.template run<2>(sums);
      if (tiling_.split == 4) exchange.template run<4>(sums);
      if (brings_scales) asm volatile("bar.sync 1, %0;" ::"r"(multiplying_threads()) : "memory");
      writer.write(sums);
    }
  }

 private:
  static constexpr int kGroups = kRows / 8;
  static constexpr bool kScaled = std::is_same_v<Element, Float8>;

  __device__ int per_cluster(int count) const { return count >> (tiling_.split >> 1); }
  __device__ int first_tile() const { return per_cluster(static_cast<int>(blockIdx.x)); }
  __device__ int tile_stride() const { return per_cluster(tiling_.blocks); }
  __device__ uint32_t input_stage(int stage) const {
    return shared_ + tiling_.input_offset() + stage * kRows * kProductStepBytes;
  }

  // A lone warpgroup's products take little longer than this loop's own instructions. So it looks at the next
  // step's barriers, and frees the last step's stages, while they run.
  __device__ __forceinline__ void sum_steps(float (&sums)[kRows / 2], RingCursor& weights,
                                            RingCursor& inputs) const {
    const int stage_steps = tiling_.steps_per_stage;
    const int weight_stages = tiling_.weight_stages;
    const int input_stages = tiling_.input_stages;
    const uint32_t stage_bytes = uniform(tiling_.weight_stage_bytes());
    const uint32_t group_stride = stage_steps * kStepLines * kSwizzleBytes;
    const uint64_t weight_ring =
        tile_descriptor(uniform(shared_ + threadIdx.x / kWarpgroup * 8 * group_stride), group_stride);
    const uint64_t input_ring = tile_descriptor(uniform(input_stage(0)), kSwizzleBytes);
    const bool frees_inputs = lane() == 0;  // The next lane frees the weights.
    const StageFreer freer(frees_inputs ? signals_.input_free : signals_.weight_free, part_, lane() < 2);
    int used = StageFreer::kNoStage;
    bool arrived = false;
    int within = 0;
    int steps_left = steps_.size();
    pin(sums);
#pragma unroll 1
    do {
      if (!arrived) [[unlikely]] {  // The rings are to have every stage while it waits.
        await_products();
        freer.free(used);
        used = StageFreer::kNoStage;
        signals_.weight_full[weights.stage].wait(weights.parity);
        signals_.input_full[inputs.stage].wait(inputs.parity);
      }
      const uint64_t left =
          advanced(weight_ring, weights.stage * stage_bytes + within * kStepLines * kSwizzleBytes);
      const uint64_t right = advanced(input_ring, inputs.stage * kRows * kProductStepBytes);
      const auto multiply_line = [&](int line) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          multiply(Element{}, sums, advanced(left, line * kSwizzleBytes + k * 32),
                   advanced(right, line * kRows * kLineBytes + k * 32), true);
        }
        commit_products();
      };
      static_assert(kStepLines == 2);
      begin_products();
      multiply_line(0);
      const bool ends_stage = (--steps_left == 0) | (++within == stage_steps);
      const int in_use = frees_inputs ? inputs.stage : ends_stage ? weights.stage : StageFreer::kNoStage;
      within = ends_stage ? 0 : within;
      weights.advance_if(ends_stage, weight_stages);
      inputs.advance(input_stages);
      arrived = signals_.weight_full[weights.stage].has_passed(weights.parity) &
                signals_.input_full[inputs.stage].has_passed(inputs.parity);
      await_products<1>();
      freer.free(used);
      multiply_line(1);
      used = in_use;
    } while (steps_left > 0);
    await_products();
    pin(sums);
    freer.free(used);
  }

  const ProductArgs& args_;
  const ProductTiling& tiling_;
  Signals& signals_;
  uint32_t shared_;
  int part_;
  Range steps_;
};

#endif

// The registers leave room for the small kernels that wait beside it.
template <class Element, int kRows>
__global__ void __maxnreg__(kRows > 64 ? 120 : 96)
    product_kernel([[maybe_unused]] const __grid_constant__ ProductArgs args) {
#if GORGON_WGMMA
  __shared__ Signals signals;
  release_next_kernel();
  const ProductBlock<Element, kRows> block(args, signals);
  const int fetcher = static_cast<int>(threadIdx.x) - block.multiplying_threads();
  if (fetcher == 0) prefetch_map(args.weight_map);
  if (threadIdx.x < 32) block.init_signals(static_cast<int>(threadIdx.x));
  __syncthreads();
  const bool clustered = args.tiling.split > 1;
  if (clustered) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  if (uniform(fetcher) < 0) {
    block.multiply_tiles();
    if (prefetches_kv(kRows) && threadIdx.x == 0) signals.ended.arrive();
    return;
  }
  if (fetcher == 0) block.fetch_weights();
  if (fetcher == 32) block.fetch_inputs();
  if (prefetches_kv(kRows) && fetcher >= 64) args.next_kv.run_until(signals.ended);
  __syncwarp();
  if (clustered) asm volatile("barrier.cluster.wait;" ::: "memory");
#else
  __trap();
#endif
}

template <class Element, int kRows>
void launch_product(const Queue& queue, const Product& product) {
  // What the multiprocessor has, less room for the small kernels that wait beside this one.
  constexpr int kSharedBudget = 218 << 10;
  const Matrix& weight = product.weight;
  const ProductTiling tiling =
      choose_tiling({shape_of(weight), product.split, kRows, kSharedBudget}, queue.multiprocessors);
  ProductArgs args{
      map_row_groups(weight, tiling.tile_rows, tiling.steps_per_stage * kStepLines),
      map_lines(product.in, kRows),
      tiling,
      {},
      {product.out.first(product.in.rows), weight.rows, weight.scales, product.in.scales, product.gated},
      WeightPrefetch(product.next_weight),
      KvPrefetch(product.next_kv)};
  for (int part = 0; part < tiling.split; ++part) args.steps[part] = product.split.steps_of(part);
  launch(queue, product_kernel<Element, kRows>,
         {dim3(tiling.blocks), tiling.warpgroups() * kWarpgroup + fetching_threads(kRows),
          static_cast<size_t>(tiling.shared_bytes() + kSwizzleBytes), tiling.split},
         args);
}

}  // namespace

void stream_product(const Queue& queue, const Product& product) {
  const auto with_type = [&]<class Element>(Element) {
    with_size_for<8, 16, 32, 64, kStreamedRows>(
        product.in.rows, [&](auto rows) { launch_product<Element, decltype(rows)::value>(queue, product); });
  };
  if (product.weight.dtype == DType::FP8) return with_type(Float8{});
  with_16_bit_type(product.weight.dtype, with_type);
}

}  // namespace gorgon::cuda
