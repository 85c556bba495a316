#pragma once

#include <vector>

#include "kernels/cuda/products/product_tiling.h"

// How the GEMM for many rows cuts up its output. No choice here changes a bit of it.
namespace gorgon::cuda {

inline constexpr int kTileInputs = 128;

// What the blocks of a cluster share.
enum class Sharing {
  Nothing,
  Weights,  // Two blocks with different inputs fetch half of the weights each, for both.
  Inputs,   // The other way round, if there is one tile of inputs.
  Tile,     // One block for each part of K. Then no block has a second tile.
};

struct TileGrid {
  int cols = 0;          // Rows of the weight in a tile: 64, 128 or 256; or with `in_turn`, 128, 176 or 192.
  bool in_turn = false;  // One block sums all parts of a split K, which takes twice the registers.
  Sharing sharing = Sharing::Nothing;
};

std::vector<TileGrid> possible_grids(int input_rows, KSplit split);

TileGrid choose_grid(int input_rows, WeightShape weight, KSplit split, int multiprocessors);

}  // namespace gorgon::cuda
