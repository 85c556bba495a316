#pragma once

#include "kernels/shared/search_ops.h"

namespace gorgon {

// A recurrent drafter's sum for each row of a level. Every term is optional.
struct SumAlongPath {
  static constexpr int kThreads = 256;
  SearchLevel level;
  Matrix of_row = {};
  Matrix of_parent = {};  // Its rows are those of the level before; at depth 0, the sequences.
  Matrix of_sequence = {};
  const float* bias = nullptr;
  bool applies_silu = false;
  Matrix out;  // May be `of_row`.

  int teams() const { return level.row_count(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const int parent = level.depth == 0 ? row : level.parent_rows[row];
    for_each(team, out.cols, [&](int col) {
      float sum = bias != nullptr ? bias[col] : 0;
      if (of_row.data != nullptr) sum += element(of_row, row, col);
      if (of_parent.data != nullptr) sum += element(of_parent, parent, col);
      if (of_sequence.data != nullptr) sum += element(of_sequence, row / level.rows_each(), col);
      set_element(out, row, col, applies_silu ? silu(sum) : sum);
    });
  }
};

}  // namespace gorgon
