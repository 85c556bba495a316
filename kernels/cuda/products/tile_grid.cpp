#include "kernels/cuda/products/tile_grid.h"

#include <algorithm>

namespace gorgon::cuda {
namespace {

// In nanoseconds, fitted to tests/benchmarks/product_sweep.cpp on an H200.
double cost_of(const TileGrid& grid, int input_rows, WeightShape weight, KSplit split, int multiprocessors) {
  const int weight_users = grid.sharing == Sharing::Weights ? 2 : 1;
  const int input_users = grid.sharing == Sharing::Inputs ? 2 : 1;
  const int cluster = grid.sharing == Sharing::Tile ? split.parts : 1;
  const int input_tiles = round_up(ceil_div(input_rows, kTileInputs), weight_users);
  const int blocks = input_tiles * ceil_div(weight.rows, grid.cols) * cluster;
  const int room = std::max(cluster > 2 ? multiprocessors * 7 / 8 : multiprocessors, 1);
  // For 128 bytes of K. A block that is alone with its weights waits for memory, and all share L2.
  const double multiplying = (input_tiles == 1 ? 3.1 : 2.62) * grid.cols + 18;
  const int fetched_rows = kTileInputs / input_users + grid.cols / weight_users;
  const double fetching = 2.06 * fetched_rows * std::min(blocks, room) / multiprocessors;
  const int lines = 2 * ceil_div(split.steps, cluster);
  const double ending = 4.5 * grid.cols + 400 + (cluster > 1 ? 1500 : 0) + (grid.in_turn ? 50 : 0);
  return ceil_div(blocks, room) * (lines * std::max(multiplying, fetching) + ending);
}

}  // namespace

std::vector<TileGrid> possible_grids(int input_rows, KSplit split) {
  std::vector<TileGrid> grids;
  for (const Sharing sharing :
       {Sharing::Nothing, input_rows > kTileInputs ? Sharing::Weights : Sharing::Inputs}) {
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
