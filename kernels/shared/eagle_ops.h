#pragma once

#include "kernels/shared/search_ops.h"

// The parts of EAGLE-3 that are not its layer. Its row at position p joins token p to the model's feature
// at p - 1. So the row depends on no later token, and position 0 has none.
namespace gorgon {

// Keeps each row's feature at the row's cell.
struct StoreFeatures {
  static constexpr int kThreads = 512;
  const RowInfo* rows = nullptr;
  Matrix in;
  Matrix features;  // [cell, this rank's columns]

  int teams() const { return in.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const KvCell cell = rows[row].cell;
    if (cell == kNoCell) return;
    for_each(team, in.cols, [&](int col) { set_element(features, cell, col, element(in, row, col)); });
  }
};

// Gives each row the feature before its own position, with zeros in the other ranks' columns.
struct LoadFeatures {
  static constexpr int kThreads = 512;
  const RowInfo* rows = nullptr;
  const SegmentInfo* segments = nullptr;
  Matrix features;
  Range mine;
  Matrix out;

  int teams() const { return out.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const RowInfo& row = rows[index];
    KvCell before = kNoCell;
    if (row.cell != kNoCell && row.position > 0) {
      before = row.tail_count > 1 ? row.tail[row.tail_count - 2]
                                  : cell_of(segments[row.segment].pages, row.position - 1);
    }
    for_each(team, out.cols, [&](int col) {
      const bool held = before != kNoCell && mine.contains(col);
      set_element(out, index, col, held ? element(features, before, col - mine.begin) : 0);
    });
  }
};

// RMSNorm in place, for each run of `width` columns by itself.
struct NormColumns {
  static constexpr int kThreads = 512;
  Matrix values;
  int width = 0;
  const float* weight = nullptr;  // For every column.
  float epsilon = 0;

  constexpr int runs() const { return values.cols / width; }
  int teams() const { return values.rows * runs(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const int row = index / runs();
    const int first = index % runs() * width;
    float squares = 0;
    for_each(team, width, [&](int i) {
      const float value = element(values, row, first + i);
      squares += value * value;
    });
    const float scale = 1 / sqrtf(team.reduce(squares, Sum{}) / static_cast<float>(width) + epsilon);
    for_each(team, width, [&](int i) {
      set_element(values, row, first + i, element(values, row, first + i) * scale * weight[first + i]);
    });
  }
};

}  // namespace gorgon
