#include "kernels/backend.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/shared/ops.h"

namespace gorgon {

void* Arena::bytes(size_t count) {
  total_bytes_ += count;
  return buffers_.emplace_back(backend_->allocate(count)).get();
}

size_t Arena::matrix_bytes(int rows, int cols, DType dtype) {
  const size_t scale_bytes = dtype == DType::FP8 ? sizeof(float) : 0;
  return round_up(rows, kRowCountAlignment) * (padded_stride(cols, dtype) * size_of(dtype) + scale_bytes);
}

Matrix Arena::matrix(int rows, int cols, DType dtype) {
  Matrix made{bytes(matrix_bytes(rows, cols, dtype)), dtype, rows, cols, padded_stride(cols, dtype)};
  if (dtype == DType::FP8) made.scales = made.row<float>(round_up(rows, kRowCountAlignment));
  return made;
}

Int4Matrix Arena::int4_matrix(int rows, int groups) {
  const Int4Matrix shape{.rows = rows, .groups = groups};
  return shape.placed_at(bytes(shape.bytes()));
}

AttentionScratch allocate_attention_scratch(int rows, int query_heads, int head_dim, const Matrix& idle,
                                            Arena& arena) {
  // Only steps of few blocks split, with up to 128 queries in each.
  constexpr int64_t kSplitQueries = 48 * 128;
  constexpr int kMostSplits = 16;
  const int64_t queries = int64_t{rows} * query_heads;
  const int64_t parts = std::max(queries, std::min(queries, kSplitQueries) * kMostSplits);
  const size_t sums = round_up<size_t>(parts * head_dim * sizeof(float), kRowAlignmentBytes);
  const size_t unquantized = round_up<size_t>(sums + 2 * parts * sizeof(float), kRowAlignmentBytes);
  const size_t end = unquantized + queries * head_dim * sizeof(uint16_t);
  std::byte* memory = end <= idle.rows * idle.row_bytes() ? idle.row(0) : arena.array<std::byte>(end);
  return {reinterpret_cast<float*>(memory), memory + sums, parts, memory + unquantized};
}

std::vector<float> read_matrix(Backend& backend, const Matrix& matrix) {
  if (matrix.rows == 0) return {};
  // Some columns of a wider matrix end before their last row's stride does.
  const size_t bytes = (matrix.rows - 1) * matrix.row_bytes() + matrix.cols * size_of(matrix.dtype);
  const auto stored = read_array(backend, matrix.row(0), bytes);
  const auto scales = matrix.scales != nullptr ? read_array(backend, matrix.scales, matrix.rows)
                                               : std::vector<float>(matrix.rows, 1.0F);
  const size_t cols = matrix.cols;
  std::vector<float> values(matrix.rows * cols);
  for (int row = 0; row < matrix.rows; ++row) {
    const std::span target(values.data() + row * cols, cols);
    to_floats(stored.data() + row * matrix.row_bytes(), matrix.dtype, target.data(), cols);
    for (float& value : target) value *= scales[row];
  }
  return values;
}

void write_matrix(Backend& backend, const std::vector<float>& values, const Matrix& matrix) {
  Arena staging(backend);
  const Matrix wide = staging.matrix(matrix.rows, matrix.cols, DType::F32);
  std::vector<float> padded(wide.rows * wide.stride);
  for (int64_t row = 0; row < wide.rows; ++row) {
    std::copy_n(values.begin() + row * wide.cols, wide.cols, padded.begin() + row * wide.stride);
  }
  backend.upload(wide.data, padded.data(), padded.size() * sizeof(float));
  backend.convert(wide, matrix, nullptr);
  backend.synchronize();
}

void fill_random(Backend& backend, const Matrix& matrix, float deviation, uint64_t seed) {
  backend.run({FillRandom{matrix, deviation, seed}});
}

}  // namespace gorgon
