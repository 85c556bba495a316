#pragma once

#include "kernels/attention_args.h"
#include "kernels/cuda/products/int4_tiling.h"
#include "kernels/cuda/queue.h"
#include "kernels/weight.h"

// Our own GEMMs.
namespace gorgon::cuda {

struct Product {
  Matrix in;
  Matrix weight;
  Matrix out;
  bool gated = false;  // `out` is half as wide, and 16-bit.
  KSplit split;
  Matrix next_weight = {};  // A hint: worth bringing into L2 while this product waits.
  KvReads next_kv = {};     // The same, while it leaves the memory idle.
};

inline WeightShape shape_of(const Matrix& weight) {
  return {weight.rows, weight.cols * size_of(weight.dtype)};
}

// The most rows that the streaming product takes.
inline constexpr int kStreamedRows = 128;

// These two give the same bits for the same split, and need runs_hopper_code().
void stream_product(const Queue& queue, const Product& product);
void tiled_product(const Queue& queue, const Product& product, const TileGrid& grid, BlockRoom room);

// For the tiled product. It differs from card to card.
BlockRoom find_block_room(const Queue& queue);

struct Int4Product {
  Matrix in;  // FP8.
  Int4Matrix weight;
  Matrix out;
  bool gated = false;
  KSplit split;
  Matrix next_weight = {};  // As in Product.
};

// Its nibbles or its scales, which have `group_bytes` for each group, as a matrix of bytes.
inline Matrix bytes_of(const Int4Matrix& weight, void* data, int group_bytes) {
  return {data, DType::FP8, weight.rows, weight.groups * group_bytes, int64_t{weight.stride()} * group_bytes};
}

inline WeightShape shape_of(const Int4Matrix& weight) {
  return {weight.rows, weight.groups * kInt4GroupBytes};
}

// In these two, a row's bits do not depend on the row count. The first needs runs_hopper_code(), and the
// second takes 16-bit inputs on every card.
void int4_fp8_product(const Queue& queue, const Int4Product& product, const Int4Tiling& tiling);
void int4_plain_product(const Queue& queue, const Matrix& in, const Int4Matrix& weight, const Matrix& out);

}  // namespace gorgon::cuda
