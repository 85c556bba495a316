#pragma once

#include "kernels/shared/search_ops.h"

namespace gorgon {

// A recurrent drafter's sum for each row of a level. Every term is optional.
struct SumAlongPath {
  static constexpr int kThreads = 1024;  // A column each, so that their loads wait together.
  SearchLevel level;
  Matrix of_row = {};
  Matrix of_parent = {};  // Its rows are those of the level before; at depth 0, the sequences.
  Matrix of_sequence = {};
  const float* bias = nullptr;
  bool applies_silu = false;
  Matrix out;  // May be `of_row`.
  Matrix of_token = {};
  Matrix normed = {};  // Optional: the RMS norm of `out`, without weights.
  float epsilon = 0;

  int teams() const { return level.row_count(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const int parent = level.depth == 0 ? row : level.parent_rows[row];
    const TokenId token = level.rows[row].token;
    const int sequence = row / level.rows_each();
    float squares = 0;
    for_each(team, out.cols, [&](int col) {
      // All loads come before any use, so that they make one trip.
      const Term terms[] = {
          {of_row, row, col}, {of_parent, parent, col}, {of_sequence, sequence, col}, {of_token, token, col}};
      float sum = bias != nullptr ? bias[col] : 0;
      for (const Term& term : terms) sum += term.value();
      if (applies_silu) sum = silu(sum);
      set_element(out, row, col, sum);
      squares += sum * sum;
    });
    if (normed.data == nullptr) return;
    const float scale = 1 / sqrtf(team.reduce(squares, Sum{}) / static_cast<float>(out.cols) + epsilon);
    for_each(team, out.cols, [&](int col) { set_element(normed, row, col, scale * element(out, row, col)); });
  }

 private:
  // An element of 16 or 32 bits, or zero.
  class Term {
   public:
    GORGON_SHARED Term(const Matrix& matrix, int row, int col) : dtype_(matrix.dtype) {
      if (matrix.data == nullptr) return;
      if (dtype_ == DType::F32) wide_ = matrix.row<float>(row)[col];
      if (dtype_ != DType::F32) narrow_ = matrix.row<uint16_t>(row)[col];
    }

    GORGON_SHARED float value() const {
      return dtype_ == DType::F32    ? wide_
             : dtype_ == DType::BF16 ? bf16_to_float(narrow_)
                                     : f16_to_float(narrow_);
    }

   private:
    DType dtype_;
    float wide_ = 0;
    uint16_t narrow_ = 0;
  };
};

}  // namespace gorgon
