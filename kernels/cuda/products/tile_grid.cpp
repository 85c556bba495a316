#include "kernels/cuda/products/tile_grid.h"

#include <algorithm>

namespace gorgon::cuda {
namespace {

// In nanoseconds, fitted to tests/benchmarks/product_sweep.cpp on an H100.
double cost_of(const TileGrid& grid, int input_rows, WeightShape weight, KSplit split, BlockRoom room) {
  const int tile_users = grid.parts == PartsBy::Blocks ? split.parts : 1;
  const int input_tiles = round_up(ceil_div(input_rows, kTileInputs), grid.sharers);
  const int blocks = input_tiles * ceil_div(weight.rows, grid.cols) * tile_users;
  const bool in_fours = grid.sharers * tile_users > 2;
  const int at_once = std::max(in_fours ? room.in_fours : room.in_pairs, 1);
  // For 128 bytes of K. All blocks share L2, and narrow tiles are bound by shared memory.
  const double multiplying = std::max(2.62 * grid.cols + 18, 1.3 * (kTileInputs + grid.cols));
  const int fetched_rows = kTileInputs + grid.cols / grid.sharers;
  const double fetching = 2.2 * fetched_rows * std::min(blocks, at_once) / room.in_pairs;
  const int lines = 2 * ceil_div(split.steps, tile_users);
  // Even where it does not bind, fetching takes power.
  const double line = std::max(multiplying, fetching) + 0.1 * fetching;
  const double ending =
      4.5 * grid.cols + 600 + (tile_users > 1 ? 1500 : 0) + (grid.parts == PartsBy::Turns ? 50 : 0);
  const int rounds = ceil_div(blocks, at_once);
  return rounds * (lines * line + ending) + (in_fours ? 1500 * (rounds - 1) : 0);
}

}  // namespace

std::vector<TileGrid> possible_grids(KSplit split) {
  std::vector<TileGrid> grids;
  for (const int sharers : {1, 2, 4}) {
    for (const int cols : {128, 144, 160, 176, 192}) grids.push_back({cols, PartsBy::Turns, sharers});
    if (sharers == 4 || sharers * split.parts > 4) continue;
    const int widest = split.parts == 4 ? kWidestTileOfFour : kWidestSharedTile;
    for (const int cols : {64, 128, 144, 224, 256}) {
      if (split.parts == 1) {
        grids.push_back({cols, PartsBy::None, sharers});
      } else if (cols <= widest) {
        grids.push_back({cols, PartsBy::Blocks, sharers});
      }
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
