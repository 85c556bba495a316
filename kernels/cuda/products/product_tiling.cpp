#include "kernels/cuda/products/product_tiling.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace gorgon::cuda {
namespace {

constexpr int kMaxTileRows = 128;

constexpr int kKiB = 1024;

struct Cut {
  ProductTiling tiling;
  int64_t cost = std::numeric_limits<int64_t>::max();  // In bytes that the busiest block must move.
  bool fits = false;                                   // All its blocks run at once.
};

// The constants come from timings on H100 and H200.
Cut cheapest_cut(WeightShape weight, int split, int input_rows, int multiprocessors) {
  const int room = blocks_at_once(split, multiprocessors);
  const int steps = ceil_div(weight.row_bytes, kProductStepBytes);
  Cut best;
  for (int tile_rows = 16; tile_rows <= kMaxTileRows; tile_rows += 16) {
    ProductTiling cut{.tile_rows = tile_rows, .split = split, .tiles = ceil_div(weight.rows, tile_rows)};
    cut.steps_per_stage = std::min({kMaxTileRows / tile_rows, 4, ceil_div(steps, split)});
    const int rounds = ceil_div(cut.tiles * split, room);
    cut.blocks = split > 1 ? cut.tiles * split : ceil_div(cut.tiles, rounds);
    // A warpgroup takes as long for fewer rows, and inputs come from L2, which is cheaper than weights.
    const int rows = std::max(tile_rows, kWarpgroupRows) + input_rows * 3 / 4;
    const int exchange = (split - 1) * (36 * kKiB + input_rows * 600);
    const int64_t cost = int64_t{rounds} * (rows * ceil_div(steps, split) * kProductStepBytes + exchange);
    if (cost < best.cost) best = {cut, cost, split == 1 || rounds == 1};
  }
  return best;
}

int input_ring_bytes(const ProductTiling& tiling) {
  // A lone warpgroup takes a step's inputs in half the time.
  if (tiling.input_rows == 64) return (tiling.warpgroups() == 1 ? 80 : 64) * kKiB;
  return (tiling.input_rows <= 16 ? 24 : tiling.input_rows == 32 ? 48 : 96) * kKiB;
}

}  // namespace

// Larger clusters cannot use every multiprocessor, since each must lie within one group of them.
int blocks_at_once(int split, int multiprocessors) {
  return std::max(split <= 2 ? multiprocessors : multiprocessors * 3 / 4, 1);
}

KSplit choose_k_split(WeightShape weight, int input_rows, int multiprocessors) {
  const int steps = ceil_div(weight.row_bytes, kProductStepBytes);
  Cut best;
  for (int split = 1; split <= std::min(kMaxProductSplit, steps); split *= 2) {
    const Cut cut = cheapest_cut(weight, split, input_rows, multiprocessors);
    if (cut.fits && cut.cost < best.cost && steps >= split * cut.tiling.steps_per_stage) best = cut;
  }
  return {best.tiling.split, steps, best.tiling.steps_per_stage};
}

int ProductTiling::shared_bytes() const {
  // Warpgroups read 64 rows whatever the tile has. They ignore the extra results, but need the memory.
  const int overread = (warpgroups() * kWarpgroupRows - tile_rows) * steps_per_stage * kProductStepBytes;
  return std::max(exchange_offset() + (split - 1) * exchange_groups() * exchange_group_bytes(),
                  input_offset() + overread);
}

ProductTiling choose_tiling(const ProductShape& shape, int multiprocessors) {
  ProductTiling tiling =
      cheapest_cut(shape.weight, shape.split.parts, shape.input_rows, multiprocessors).tiling;
  tiling.input_rows = shape.input_rows;
  const int rounds = ceil_div(tiling.tiles * tiling.split, tiling.blocks);
  const int stages = rounds * ceil_div(shape.split.steps_of(0).size(), tiling.steps_per_stage);
  tiling.input_stages =
      std::min({input_ring_bytes(tiling) / tiling.input_stage_bytes(), stages * tiling.steps_per_stage, 8});
  tiling.weight_stages = std::min(stages, kMaxProductStages);
  while (tiling.shared_bytes() > shape.shared_bytes && tiling.weight_stages > 2) --tiling.weight_stages;
  // More requests lengthen the queues that inputs wait in, which only a long stream makes up for.
  const int in_flight = (stages * tiling.weight_stage_bytes() > 600 * kKiB ? 96 : 64) * kKiB;
  tiling.stages_in_flight =
      std::max(2, (in_flight + tiling.weight_stage_bytes() / 2) / tiling.weight_stage_bytes());
  return tiling;
}

}  // namespace gorgon::cuda
