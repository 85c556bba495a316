#include "kernels/cuda/products/int4_tiling.h"

#include <algorithm>
#include <bit>

namespace gorgon::cuda {
namespace {

Int4Tiling with_rings(Int4Tiling tiling) {
  // What the multiprocessor has, less room for the small kernels that wait beside this one.
  constexpr int kSharedBudget = 218 << 10;
  constexpr int kBytesInFlight = 64 << 10;  // More only lengthens the queues that the inputs wait in.
  tiling.weight_stages = kMaxProductStages;
  while (tiling.shared_bytes() > kSharedBudget) --tiling.weight_stages;
  tiling.stages_in_flight = std::max(2, kBytesInFlight / tiling.weight_stage_bytes());
  return tiling;
}

Int4Tiling paired_tiling(int input_rows, WeightShape weight, int multiprocessors) {
  Int4Tiling tiling{.input_rows = kPairedInputs, .tile_rows = kPairedWarpgroups * kWarpgroupRows};
  tiling.input_tiles = ceil_div(input_rows, kPairedInputs);
  tiling.weight_tiles = round_up(ceil_div(weight.rows, tiling.tile_rows), 2);
  tiling.blocks = std::min(tiling.tiles(), multiprocessors / 2 * 2);
  return with_rings(tiling);
}

// In cycles, roughly: it is meant to rank as tests/benchmarks/int4_sweep.cpp does on an H100.
double cycles_of(const Int4Tiling& tiling, KSplit split, int multiprocessors) {
  const int room = blocks_at_once(tiling.split, multiprocessors);
  const double rows = tiling.input_rows;
  const double weight_bytes = tiling.weight_stage_bytes() + tiling.scale_stage_bytes();
  const double from_memory = weight_bytes * std::min(tiling.blocks, room) / tiling.input_tiles / 1900;
  const double from_cache = (weight_bytes + std::min<double>(rows, kTileInputs) * kStepGroups * 128) / 36;
  // A warpgroup widens, multiplies and scales in turn, so it takes several to keep the tensor cores busy.
  const double alone = rows <= 64 ? 220 + rows : 220 + 2.5 * rows;
  const double multiplying =
      kStepGroups * std::max(alone, tiling.warpgroups() * std::max(130.0 + rows / 2, 50 + 2 * rows));
  // Warps past the tile's end multiply too, and with many rows that takes power from the others.
  const double padding = 1 - static_cast<double>(tiling.tile_rows) / (tiling.warpgroups() * kWarpgroupRows);
  const double wasted = multiplying * padding * std::max(rows - 32, 0.0) / 96;
  // The three never overlap perfectly.
  const double step =
      std::max({from_memory, from_cache, multiplying}) + 0.1 * (from_cache + multiplying) + wasted;
  const double ending = 600 + 10 * rows + (tiling.split - 1) * (800 + 8 * rows);
  return ceil_div(tiling.tiles() * tiling.split, room) *
         (ceil_div(split.steps, tiling.split) * step + ending);
}

}  // namespace

KSplit choose_int4_split(WeightShape weight, int multiprocessors) {
  const int steps = ceil_div(weight.row_bytes, kProductStepBytes);
  std::vector<KSplit> splits;
  for (int parts = 1; parts <= std::min(kMaxProductSplit, steps); parts *= 2)
    splits.push_back({parts, steps, 1});
  return std::ranges::min(splits, {}, [&](KSplit split) {
    const auto cycles = [&](int rows) {
      return cycles_of(choose_int4_tiling(rows, weight, split, multiprocessors), split, multiprocessors);
    };
    // Small steps matter most, but a near tie there should not cost large batches much.
    return 4 * cycles(kFixedOrderRows) + cycles(kTileInputs);
  });
}

std::vector<Int4Tiling> possible_int4_tilings(int input_rows, WeightShape weight, KSplit split,
                                              int multiprocessors) {
  Int4Tiling tiling;
  tiling.input_rows =
      std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(input_rows))), 8, kTileInputs);
  tiling.input_tiles = ceil_div(input_rows, tiling.input_rows);
  std::vector<Int4Tiling> tilings;
  for (tiling.tile_rows = 16; tiling.tile_rows <= kInt4Warpgroups * kWarpgroupRows; tiling.tile_rows += 16) {
    tiling.weight_tiles = ceil_div(weight.rows, tiling.tile_rows);
    if (split.parts > 1) {
      tiling.split = split.parts;
      tiling.blocks = tiling.tiles() * split.parts;
      tilings.push_back(with_rings(tiling));
    }
    if (split.parts == 1 || tiling.input_rows == kTileInputs) {
      tiling.split = 1;
      tiling.blocks = ceil_div(tiling.tiles(), ceil_div(tiling.tiles(), multiprocessors));
      tilings.push_back(with_rings(tiling));
    }
  }
  std::erase_if(tilings, [](const Int4Tiling& each) { return each.weight_stages < 2; });
  if (input_rows > kTileInputs && multiprocessors > 1)
    tilings.push_back(paired_tiling(input_rows, weight, multiprocessors));
  return tilings;
}

Int4Tiling choose_int4_tiling(int input_rows, WeightShape weight, KSplit split, int multiprocessors) {
  return std::ranges::min(
      possible_int4_tilings(input_rows, weight, split, multiprocessors), {},
      [&](const Int4Tiling& tiling) { return cycles_of(tiling, split, multiprocessors); });
}

}  // namespace gorgon::cuda
