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

// Makes the rows of a search's level into rows that attention takes. An idle sequence's are padding.
struct PlaceDraftRows {
  static constexpr int kThreads = 32;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  SearchLevel level;
  const RowInfo* parents = nullptr;  // The rows of the level before.
  int attention_window = 0;
  int sink_tokens = 0;
  KvCell first_cell = 0;  // Their KV lies outside the scheduler's pages.
  SegmentInfo* placed = nullptr;

  int teams() const { return level.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const SlotId slot = segments[index].slot;
    const int root = table.slot(slot).kv_length;
    const int first_row = index * level.rows_each();
    if (team.leads()) placed[index] = {table.pages(slot), first_row, level.rows_each(), root};
    if (level.is_idle(index)) return;
    for_each(team, level.rows_each(), [&](int i) {
      RowInfo& row = level.rows[first_row + i];
      row.position = root + level.depth;
      row.cell = first_cell + first_row + i;
      row.segment = index;
      const bool windowed = attention_window > 0 && row.position >= attention_window;
      row.span = {windowed ? row.position + 1 - (attention_window - sink_tokens) : 1, root};
      for (int above = 0; above < level.depth; ++above)
        row.tail[above] = parents[level.parent_rows[first_row + i]].tail[above];
      row.tail[level.depth] = row.cell;
      row.tail_count = level.depth + 1;
    });
  }
};

}  // namespace gorgon
