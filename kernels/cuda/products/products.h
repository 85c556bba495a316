#pragma once

#include "kernels/cuda/products/product_tiling.h"
#include "kernels/cuda/products/tile_grid.h"
#include "kernels/cuda/queue.h"
#include "kernels/matrix.h"

// Our two GEMMs, which give the same bits for the same split. Both need runs_hopper_code().
namespace gorgon::cuda {

struct Product {
  Matrix in;
  Matrix weight;
  Matrix out;
  bool gated = false;  // `out` is half as wide, and 16-bit.
  KSplit split;
};

inline WeightShape shape_of(const Matrix& weight) {
  return {weight.rows, weight.cols * size_of(weight.dtype)};
}

// Rows that the streaming product takes in one pass over the weights.
inline constexpr int kStreamedRows = 64;

void stream_product(const Queue& queue, const Product& product);
void tiled_product(const Queue& queue, const Product& product, const TileGrid& grid);

}  // namespace gorgon::cuda
