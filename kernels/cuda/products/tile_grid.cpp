#include "kernels/cuda/products/tile_grid.h"

#include <algorithm>

namespace gorgon::cuda {
namespace {

// In cycles of the busiest multiprocessor. tests/benchmarks/product_sweep.cpp sets it beside timings.
double cost_of(const TileGrid& grid, int input_rows, WeightShape weight, KSplit split, int multiprocessors) {
  const bool paired = grid.sharing == Sharing::Weights;
  const int cluster = grid.sharing == Sharing::Tile ? split.parts : 1;
  const int input_tiles = round_up(ceil_div(input_rows, kTileInputs), paired ? 2 : 1);
  const int blocks = input_tiles * ceil_div(weight.rows, grid.cols) * cluster;
  const int room = std::max(cluster > 2 ? multiprocessors * 7 / 8 : multiprocessors, 1);
  const double multiplying = 4.0 * grid.cols + 64;
  const double fetching = 2.4 * (kTileInputs + grid.cols * (paired ? 0.75 : 1));
  const int lines = 2 * ceil_div(split.steps, cluster);
  const double ending = 6.0 * grid.cols + 500 + (cluster > 1 ? 2500 : 0);
  return ceil_div(blocks, room) * (lines * std::max(multiplying, fetching) + ending);
}

}  // namespace

std::vector<TileGrid> possible_grids(int input_rows, KSplit split) {
  std::vector<TileGrid> grids;
  for (const Sharing sharing : {Sharing::Nothing, Sharing::Weights}) {
    if (sharing == Sharing::Weights && input_rows <= kTileInputs) continue;
    for (const int cols : {176, 192}) grids.push_back({cols, true, sharing});
    grids.push_back({128, split.parts > 1, sharing});
    if (split.parts > 1) continue;
    for (const int cols : {64, 256}) grids.push_back({cols, false, sharing});
  }
  if (split.parts > 1) {
    for (const int cols : {64, 128}) grids.push_back({cols, false, Sharing::Tile});
  }
  return grids;
}

TileGrid choose_grid(int input_rows, WeightShape weight, KSplit split, int multiprocessors) {
  return std::ranges::min(possible_grids(input_rows, split), {}, [&](const TileGrid& grid) {
    return cost_of(grid, input_rows, weight, split, multiprocessors);
  });
}

}  // namespace gorgon::cuda
