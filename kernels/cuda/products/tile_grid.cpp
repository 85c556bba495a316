#include "kernels/cuda/products/tile_grid.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace gorgon::cuda {
namespace {

// In nanoseconds, fitted to tests/benchmarks/product_sweep.cpp on an H100.
double cost_of(const TileGrid& grid, int input_rows, WeightShape weight, KSplit split, BlockRoom room) {
  const int tile_users = grid.parts == PartsBy::Blocks ? split.parts : 1;
  const int cluster = grid.cluster(split.parts);
  const int blocks = ceil_div(input_rows, kTileInputs * grid.sharers) *
                     ceil_div(weight.rows, grid.cols * grid.twins) * cluster;
  const int at_once = room.at_once(cluster);
  if (at_once < cluster) return std::numeric_limits<double>::infinity();
  // For 128 bytes of K. All blocks share L2, and narrow tiles are bound by shared memory.
  const double multiplying = std::max(2.62 * grid.cols + 18, 1.3 * (kTileInputs + grid.cols));
  const int fetched_rows = kTileInputs / grid.twins + grid.cols / grid.sharers;
  const double fetching = 2.2 * fetched_rows * std::min(blocks, at_once) / room.at_once(1);
  const int lines = 2 * ceil_div(split.steps, tile_users);
  // Even where it does not bind, fetching takes power.
  const double line = std::max(multiplying, fetching) + 0.3 * fetching;
  const double ending =
      4.5 * grid.cols + 600 + (tile_users > 1 ? 1500 : 0) + (grid.parts == PartsBy::Turns ? 50 : 0);
  const int rounds = ceil_div(blocks, at_once);
  // The weights' trip from memory. The widest tiles leave room for fewer stages in flight.
  const double from_memory =
      static_cast<double>(weight.rows) * weight.row_bytes / (grid.cols > 224 ? 2300 : 2400);
  return std::max(rounds * lines * line, from_memory) + rounds * ending;
}

}  // namespace

std::vector<TileGrid> possible_grids(KSplit split) {
  std::vector<TileGrid> grids;
  for (const auto& [sharers, twins] : {std::pair{1, 1}, {2, 1}, {2, 2}}) {
    for (const int cols : decltype(kWidthsInTurn)::kAll)
      grids.push_back({cols, PartsBy::Turns, sharers, twins});
    const int widest = split.parts == 4 ? kWidestTileOfFour : kWidestSharedTile;
    for (const int cols : decltype(kWidths)::kAll) {
      const TileGrid grid{cols, split.parts == 1 ? PartsBy::None : PartsBy::Blocks, sharers, twins};
      if (split.parts == 1 || (cols <= widest && grid.cluster(split.parts) <= 4)) grids.push_back(grid);
    }
  }
  return grids;
}

TileGrid choose_grid(int input_rows, WeightShape weight, KSplit split, BlockRoom room) {
  return std::ranges::min(possible_grids(split), {}, [&](const TileGrid& grid) {
    return cost_of(grid, input_rows, weight, split, room);
  });
}

}  // namespace gorgon::cuda
