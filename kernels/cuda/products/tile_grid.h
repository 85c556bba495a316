#pragma once

#include <vector>

#include "kernels/cuda/products/product_tiling.h"

// How the GEMM for many rows cuts up its output. No choice here changes a bit of it.
namespace gorgon::cuda {

inline constexpr int kTileInputs = 128;

// Of tiles whose parts of K go to two blocks, and to four.
inline constexpr int kWidestSharedTile = 144;
inline constexpr int kWidestTileOfFour = 128;

// Who sums the parts of a split K.
enum class PartsBy {
  None,    // K is whole.
  Turns,   // One block, which takes twice the registers.
  Blocks,  // A block each, in a cluster. Then no block has a second tile.
};

struct TileGrid {
  int cols = 0;  // Rows of the weight in a tile.
  PartsBy parts = PartsBy::None;
  // 1, 2 or 4 blocks with different inputs fetch a part of the weights each, for all. Four have no second
  // tile.
  int sharers = 1;

  bool operator==(const TileGrid&) const = default;
};

// How many blocks run at once. A cluster must lie within one group of multiprocessors, so large ones leave
// some out.
struct BlockRoom {
  int in_pairs = 0;
  int in_fours = 0;
};

struct TileIndex {
  int weights = 0;
  int inputs = 0;
};

// Blocks that run together go through a band of input tiles before the next weights, so both stay in L2.
constexpr TileIndex banded_tile(int tile, int input_tiles, int weight_tiles) {
  constexpr int kBandTiles = 16;
  const int band = tile / (kBandTiles * weight_tiles);
  const int within = tile - band * kBandTiles * weight_tiles;
  const int left = input_tiles - band * kBandTiles;
  const int height = left < kBandTiles ? left : kBandTiles;
  return {within / height, band * kBandTiles + within % height};
}

std::vector<TileGrid> possible_grids(KSplit split);

TileGrid choose_grid(int input_rows, WeightShape weight, KSplit split, BlockRoom room);

}  // namespace gorgon::cuda
