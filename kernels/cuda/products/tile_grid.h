#pragma once

#include <array>
#include <vector>

#include "kernels/cuda/products/product_tiling.h"

// How the GEMM for many rows cuts up its output. No choice here changes a bit of it.
namespace gorgon::cuda {

inline constexpr int kTileInputs = 128;

// The tiles that have kernels.
template <int... kCols>
struct Widths {
  static constexpr std::array kAll{kCols...};
};
inline constexpr Widths<64, 128, 144, 224, 240, 256> kWidths;
inline constexpr Widths<128, 144, 160, 176, 192> kWidthsInTurn;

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
  // 2: blocks with different inputs fetch half of the weights each, for both.
  int sharers = 1;
  // 2: so do blocks with different weights, for their inputs.
  int twins = 1;

  constexpr int cluster(int k_parts) const {
    return sharers * twins * (parts == PartsBy::Blocks ? k_parts : 1);
  }

  bool operator==(const TileGrid&) const = default;
};

// How many blocks run at once. A cluster must lie within one group of multiprocessors, so large ones leave
// some out.
struct BlockRoom {
  int in_pairs = 0;
  int in_fours = 0;

  constexpr int at_once(int cluster) const { return cluster > 2 ? in_fours : in_pairs; }
};

struct TileIndex {
  int weights = 0;
  int inputs = 0;
};

inline constexpr int kBandTiles = 16;

// Blocks that run together go through a band of input tiles before the next weights, so both stay in L2.
constexpr TileIndex banded_tile(int tile, int input_tiles, int weight_tiles, int band_tiles = kBandTiles) {
  const int band = tile / (band_tiles * weight_tiles);
  const int within = tile - band * band_tiles * weight_tiles;
  const int left = input_tiles - band * band_tiles;
  const int height = left < band_tiles ? left : band_tiles;
  return {within / height, band * band_tiles + within % height};
}

std::vector<TileGrid> possible_grids(KSplit split);

TileGrid choose_grid(int input_rows, WeightShape weight, KSplit split, BlockRoom room);

}  // namespace gorgon::cuda
