#pragma once

#include "kernels/shared/batch_ops.h"
#include "kernels/shared/search_ops.h"

// The rows of drafters that attend. KV of tokens that are not yet in a slot's pages goes to spare cells,
// which lie past the scheduler's. An idle sequence's rows are padding.
namespace gorgon {

// What a drafter's layer sees of the context, within the slot's own window.
struct DraftSight {
  int first_position = 0;  // Above 0, it sees no sinks either.
  int window = 0;          // Positions, its own included. 0: all.

  GORGON_SHARED void set_span(RowInfo& row, AttentionWindow outer, int seen_from, int root) const {
    const int begin =
        Max{}(Max{}(outer.first_seen(row.position), first_position), window > 0 ? seen_from + 1 - window : 0);
    row.span = {begin < root ? begin : root, root};
    row.sink_count = first_position == 0 && window == 0 ? outer.sinks_at(row.position) : 0;
  }
};

// Makes the rows of a search's level into rows that attention takes.
struct PlaceDraftRows {
  static constexpr int kThreads = 32;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  SearchLevel level;
  const RowInfo* parents = nullptr;  // The rows of the level before.
  DraftSight sight;
  KvCell first_cell = 0;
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
      sight.set_span(row, table.slot(slot).window, row.position, root);
      for (int above = 0; above < level.depth; ++above)
        row.tail[above] = parents[level.parent_rows[first_row + i]].tail[above];
      row.tail[level.depth] = row.cell;
      row.tail_count = level.depth + 1;
    });
  }
};

// For a draft model: a row for each token whose KV the step has just confirmed and, with `roots`, one for
// each sequence's newest token. Every tree gets the same room, and each chain what it needs.
struct PlaceAcceptedRows {
  static constexpr int kThreads = 128;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  int tree_count = 0;
  int rows_per_tree = 0;
  Range chain_rows;  // In the step.
  int roots = 0;     // 1 or 0.
  KvCell first_root_cell = 0;
  RowInfo* rows = nullptr;
  SegmentInfo* placed = nullptr;
  int32_t* root_rows = nullptr;

  constexpr int first_chain_row() const { return tree_count * rows_per_tree; }
  constexpr int row_count() const {
    return first_chain_row() + chain_rows.size() + (segment_count - tree_count) * roots;
  }
  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const SlotId slot = segments[index].slot;
    const Verdict& verdict = verdicts[index];
    const int first = first_row(index);
    const int stored = index < tree_count ? verdict.gained : segments[index].rows;
    const int used = stored + (verdict.gained > 0 ? roots : 0);
    if (team.leads()) {
      placed[index] = {table.pages(slot), first, used, verdict.old_kv_length};
      root_rows[index] = used > stored ? first + stored : 0;
    }
    for_each(team, first_row(index + 1) - first, [&](int i) {
      RowInfo& row = rows[first + i];
      row = {};
      if (i >= used) return;
      const int position = verdict.old_kv_length + i;
      place_row(row, table, slot, position, i < stored ? 0 : 1);
      row.token = table.history(slot)[position];
      row.segment = index;
      // The root's own page may not have been reserved yet.
      row.cell = row.tail[0] = i < stored ? cell_of(table.pages(slot), position) : first_root_cell + index;
    });
  }

 private:
  constexpr int first_row(int index) const {
    if (index == segment_count) return row_count();
    if (index < tree_count) return index * rows_per_tree;
    return first_chain_row() + segments[index].first_row - chain_rows.begin + (index - tree_count) * roots;
  }
};

// How the rows of a DFlash block see the context and each other.
struct BlockSight {
  int window = 0;
  bool window_ends_at_root = false;  // Else at each row.
  bool causal = false;

  friend constexpr bool operator==(BlockSight, BlockSight) = default;
};

// A block for each sequence: its newest token, and then masks.
struct PlaceBlockRows {
  static constexpr int kThreads = 32;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  SearchLevel roots;
  int block_rows = 0;
  TokenId mask = 0;
  BlockSight sight;
  KvCell first_cell = 0;
  Range predicting;  // The rows of a block that get logits.
  RowInfo* rows = nullptr;
  SegmentInfo* placed = nullptr;
  int32_t* sources = nullptr;  // [predicting, segment]: their places among all rows.

  int teams() const { return roots.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const SlotId slot = segments[index].slot;
    const int root = table.slot(slot).kv_length;
    const int first = index * block_rows;
    if (team.leads()) placed[index] = {table.pages(slot), first, block_rows, root};
    for_each(team, block_rows, [&](int i) {
      if (predicting.contains(i)) sources[(i - predicting.begin) * roots.segment_count + index] = first + i;
      RowInfo& row = rows[first + i];
      row = {};
      if (roots.is_idle(index)) return;
      row.token = i == 0 ? table.history(slot)[root] : mask;
      row.position = root + i;
      row.cell = first_cell + first + i;
      row.segment = index;
      DraftSight{.window = sight.window}.set_span(row, table.slot(slot).window,
                                                  sight.window_ends_at_root ? root - 1 : row.position, root);
      row.tail_count = sight.causal ? i + 1 : block_rows;
      for (int other = 0; other < row.tail_count; ++other) row.tail[other] = first_cell + first + other;
    });
  }
};

}  // namespace gorgon
