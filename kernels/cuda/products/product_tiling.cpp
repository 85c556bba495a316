#include "kernels/cuda/products/product_tiling.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace gorgon::cuda {
namespace {

constexpr int kMaxTileRows = 128;

constexpr int kKiB = 1024;

// In bytes that the busiest block must move. The constants come from timings on H100 and H200.
int64_t cost_of(const ProductShape& shape, const ProductTiling& tiling) {
  const int rounds = ceil_div(tiling.tiles * tiling.split, tiling.blocks);
  // A warpgroup takes as long for fewer rows, and inputs come from L2, which is cheaper than weights.
  const int rows = std::max(tiling.tile_rows, kWarpgroupRows) + shape.planned_rows * 3 / 4;
  const int exchange = (tiling.split - 1) * (36 * kKiB + shape.planned_rows * 600);
  return int64_t{rounds} * rows * ceil_div(tiling.steps, tiling.split) * kProductStepBytes + exchange;
}

ProductTiling cheapest_cut(const ProductShape& shape, int multiprocessors) {
  ProductTiling best;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int split = 1; split <= kMaxProductSplit; split *= 2) {
    // Larger clusters cannot use every multiprocessor, since each must lie within one group of them.
    const int room = split <= 2 ? multiprocessors : multiprocessors * 3 / 4;
    for (int tile_rows = 16; tile_rows <= kMaxTileRows; tile_rows += 16) {
      ProductTiling cut{
          .tile_rows = tile_rows, .split = split, .tiles = ceil_div(shape.weight_rows, tile_rows)};
      cut.steps = ceil_div(shape.row_bytes, kProductStepBytes);
      cut.steps_per_stage = std::min({kMaxTileRows / tile_rows, 4, cut.steps});
      if (split > 1 && (cut.tiles * split > room || cut.steps < split * cut.steps_per_stage)) continue;
      cut.blocks = ceil_div(cut.tiles, ceil_div(cut.tiles, room)) * split;
      if (const int64_t cost = cost_of(shape, cut); cost < best_cost) {
        best = cut;
        best_cost = cost;
      }
    }
  }
  return best;
}

}  // namespace

int ProductTiling::shared_bytes() const {
  // Warpgroups read 64 rows whatever the tile has. They ignore the extra results, but need the memory.
  const int overread = (warpgroups() * kWarpgroupRows - tile_rows) * steps_per_stage * kProductStepBytes;
  return std::max(exchange_offset() + (split - 1) * exchange_groups() * exchange_group_bytes(),
                  input_offset() + overread);
}

ProductTiling choose_tiling(const ProductShape& shape, int multiprocessors) {
  ProductTiling tiling = cheapest_cut(shape, multiprocessors);
  tiling.input_rows = shape.input_rows;
  const int rounds = ceil_div(tiling.tiles * tiling.split, tiling.blocks);
  const int stages = rounds * ceil_div(ceil_div(tiling.steps, tiling.steps_per_stage), tiling.split);
  // Timed on an H100: a long stream at full width gains from a deeper ring, and from fewer waiting kernels.
  const bool is_long = shape.input_rows == 64 && stages * tiling.weight_stage_bytes() >= 512 * kKiB;
  tiling.release_stage = is_long ? stages - 3 : 0;
  const int input_budget = (shape.input_rows <= 16 ? 24 : is_long ? 32 : 48) * kKiB;
  tiling.input_stages =
      std::min({input_budget / tiling.input_stage_bytes(), stages * tiling.steps_per_stage, 8});
  tiling.weight_stages = std::min(stages, kMaxProductStages);
  while (tiling.shared_bytes() > shape.shared_bytes && tiling.weight_stages > 2) --tiling.weight_stages;
  // More requests than this only lengthen the queues that the inputs wait in.
  const int in_flight = 64 * kKiB;
  tiling.stages_in_flight =
      std::max(2, (in_flight + tiling.weight_stage_bytes() / 2) / tiling.weight_stage_bytes());
  return tiling;
}

}  // namespace gorgon::cuda
