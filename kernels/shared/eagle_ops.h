#pragma once

#include "kernels/attention_args.h"
#include "kernels/shared/medusa_ops.h"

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

// Every node that one sequence's search has seen, level by level.
struct EagleSearch {
  static constexpr int kMaxWidth = 10;
  static constexpr int kMaxNodes = kMaxWidth + (kMaxDraftDepth - 1) * kMaxWidth * kMaxWidth;
  static constexpr int kRoot = -1;
  struct Node {
    Candidate token;  // Scored by the chance of its whole path, or none() if logits ran out.
    int32_t parent;
  };
  Node nodes[kMaxNodes];
  int32_t expanded[kMaxWidth];  // The nodes behind the current level's rows.
};

// One pass of the drafter's layer. It has a row for each root at depth 0, and later `width` rows for each
// sequence. Every row gets `width` children.
struct EagleLevel {
  int depth = 0;
  int width = 0;
  int segment_count = 0;
  int attention_window = 0;
  int sink_tokens = 0;
  KvCell first_cell = 0;  // Its rows' KV lies outside the scheduler's pages.
  RowInfo* rows = nullptr;
  SegmentInfo* segments = nullptr;
  EagleSearch* searches = nullptr;

  constexpr int rows_each() const { return depth == 0 ? 1 : width; }
  constexpr int row_count() const { return segment_count * rows_each(); }
  constexpr Range children() const {
    const int end = width + depth * width * width;
    return {end - rows_each() * width, end};
  }

  // Completes a row whose position is set, and whose tail holds its drafted ancestors and the root.
  GORGON_SHARED void place(int index, TokenId token) const {
    RowInfo& row = rows[index];
    const bool windowed = attention_window > 0 && row.position >= attention_window;
    row.token = token;
    row.cell = first_cell + index;
    row.segment = index / rows_each();
    row.span = {windowed ? row.position + 1 - (attention_window - sink_tokens) : 1, row.position - depth};
    row.tail[depth] = row.cell;
    row.tail_count = depth + 1;
  }
};

// Makes a row of each sequence's newest token. A sequence that gained none gets padding at every level.
struct PlaceEagleRoots {
  static constexpr int kThreads = 32;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  EagleLevel level;

  int teams() const { return level.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    if (!team.leads()) return;
    const SlotId slot = segments[index].slot;
    const int position = table.slot(slot).kv_length;
    level.segments[index] = {table.pages(slot), index, 1, position};
    level.rows[index] = {};
    if (verdicts[index].gained == 0) return;
    level.rows[index].position = position;
    level.place(index, table.history(slot)[position]);
  }
};

// TopOfTiles, followed in the same array by each tile's log-sum-exp, so that ranks exchange both at once.
struct WeighTiles {
  static constexpr int kThreads = TopOfTiles::kThreads;
  using Scratch = TopOfTiles::Scratch;
  TopOfTiles top;

  int teams() const { return top.teams(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    top.run(team, index, scratch);
    const Range cols = vocab_tile(index % top.tiles, top.logits.cols);
    const float sum = log_sum_exp(team, top.logits.row<float>(index / top.tiles) + cols.begin, cols.size());
    if (team.leads()) top.candidates[top.logits.rows * top.tiles * top.k + index] = {sum, 0};
  }
};

// Adds each row's likeliest tokens to its sequence's search.
struct AddEagleChildren {
  static constexpr int kThreads = 128;
  struct Scratch {
    TopSelector<kThreads> selector;
    Candidate best[EagleSearch::kMaxWidth];
  };
  EagleLevel level;
  const Candidate* weighed = nullptr;  // From WeighTiles, one rank after the other.
  int parts = 1;
  int tiles = 0;
  const TokenId* token_map = nullptr;  // Optional.

  int teams() const { return level.row_count(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row, Scratch& scratch) const {
    if (level.rows[row].cell == kNoCell) return;
    const int per_row = tiles * level.width;
    scratch.selector.select(
        team, parts * per_row, level.width,
        [&](int i) { return part(i / per_row)[row * per_row + i % per_row]; },
        [&](int rank, Candidate best) { scratch.best[rank] = best; });
    const float top = scratch.best[0].score;
    float total = 0;
    for_each(team, parts * tiles, [&](int i) {
      total += expf(part(i / tiles)[level.row_count() * per_row + row * tiles + i % tiles].score - top);
    });
    total = team.reduce(total, Sum{});

    EagleSearch& search = level.searches[row / level.rows_each()];
    const int order = row % level.rows_each();
    const int parent = level.depth == 0 ? EagleSearch::kRoot : search.expanded[order];
    const float above = level.depth == 0 ? 1 : search.nodes[parent].token.score;
    for_each(team, level.width, [&](int rank) {
      const Candidate best = scratch.best[rank];
      Candidate child = Candidate::none();
      // Even with logits that are not finite, no child may outrank its parent.
      if (best.id != kNoToken && above != kBanned) {
        child = {above * fminf(expf(best.score - top) / total, 1),
                 token_map != nullptr ? token_map[best.id] : best.id};
      }
      search.nodes[level.children().begin + order * level.width + rank] = {child, parent};
    });
  }

 private:
  constexpr const Candidate* part(int index) const {
    return weighed + int64_t{index} * level.row_count() * tiles * (level.width + 1);
  }
};

// Sorts some of a search's nodes: likeliest first and, since ties go to the earlier one, parents first.
struct EagleRanking {
  // The compiler reads these four at a time, and must not stray into `places` while that is written.
  alignas(16) float chances[round_up(EagleSearch::kMaxNodes, 4)];
  int places[EagleSearch::kMaxNodes];

  template <class Team>
  GORGON_SHARED void rank(const Team& team, const EagleSearch& search, Range nodes) {
    for_each(team, nodes.size(), [&](int i) { chances[i] = search.nodes[nodes.begin + i].token.score; });
    team.sync();
    for_each(team, nodes.size(), [&](int i) {
      int place = 0;
      for (int other = 0; other < nodes.size(); ++other)
        place += Candidate{chances[other], other}.beats({chances[i], i}) ? 1 : 0;
      places[i] = place;
    });
    team.sync();
  }
};

// Makes the likeliest of one level's children the rows of the next.
struct ExpandEagleNodes {
  static constexpr int kThreads = 128;
  using Scratch = EagleRanking;
  EagleLevel level;
  EagleLevel next;
  int32_t* parent_rows = nullptr;  // For each row of `next`.

  int teams() const { return level.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& ranking) const {
    const int first_parent = index * level.rows_each();
    const int first_row = index * next.width;
    if (team.leads()) {
      const SegmentInfo segment = level.segments[index];
      next.segments[index] = {segment.pages, first_row, next.width, segment.kv_length};
    }
    if (level.rows[first_parent].cell == kNoCell) {
      for_each(team, next.width, [&](int i) {
        next.rows[first_row + i] = {};
        parent_rows[first_row + i] = first_parent;
      });
      return;
    }
    EagleSearch& search = level.searches[index];
    const Range children = level.children();
    ranking.rank(team, search, children);
    for_each(team, children.size(), [&](int i) {
      if (ranking.places[i] >= next.width) return;
      const int row = first_row + ranking.places[i];
      const TokenId token = search.nodes[children.begin + i].token.id;
      search.expanded[ranking.places[i]] = children.begin + i;
      parent_rows[row] = first_parent + i / level.width;
      next.rows[row] = level.rows[parent_rows[row]];
      ++next.rows[row].position;
      next.place(row, token == kNoToken ? 0 : token);
    });
  }
};

// Makes the likeliest nodes of all levels the draft.
struct FillEagleTree {
  static constexpr int kThreads = 512;
  using Scratch = EagleRanking;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  EagleLevel last;
  int drafts = 0;

  int teams() const { return last.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& ranking) const {
    const int first_row = index * last.rows_each();
    if (last.rows[first_row].cell == kNoCell) return;
    const EagleSearch& search = last.searches[index];
    DraftTree& draft = table.slot(segments[index].slot).draft;
    ranking.rank(team, search, {0, last.children().end});
    int kept = 0;
    for_each(team, last.children().end, [&](int i) {
      const EagleSearch::Node node = search.nodes[i];
      const int place = ranking.places[i] + 1;
      if (place > drafts || node.token.id == kNoToken) return;
      draft.tokens[place] = node.token.id;
      draft.chances[place] = node.token.score;
      draft.parents[place] =
          static_cast<int8_t>(node.parent == EagleSearch::kRoot ? 0 : ranking.places[node.parent] + 1);
      ++kept;
    });
    kept = team.reduce(kept, Sum{});
    if (team.leads()) draft.count = kept + 1;
  }
};

}  // namespace gorgon
