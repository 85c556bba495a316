#pragma once

#include "kernels/attention_args.h"
#include "kernels/shared/medusa_ops.h"

// Grows a tree of drafts level by level, best first, from any drafter's logits.
namespace gorgon {

// Every node that one sequence's search has seen, level by level.
struct SearchTree {
  static constexpr int kMaxWidth = 10;
  // Where the drafter is unsure, the root's 20th child is likelier than most nodes further down.
  static constexpr int kMaxRootWidth = 24;
  static constexpr int kMaxNodes = kMaxRootWidth + (kMaxDraftDepth - 1) * kMaxWidth * kMaxWidth;
  static constexpr int kRoot = -1;
  struct Node {
    Candidate token;  // Scored by the chance of its whole path, or none() if logits ran out.
    int32_t parent;
  };
  Node nodes[kMaxNodes];
  int32_t expanded[kMaxWidth];  // The nodes behind the current level's rows.
};

// One pass of a drafter. It has a row for each root at depth 0, and later `width` rows for each sequence.
// A root gets `root_width` children, and every other row `width`.
struct SearchLevel {
  int depth = 0;
  int width = 0;
  int root_width = 0;
  int segment_count = 0;
  const Verdict* verdicts = nullptr;
  RowInfo* rows = nullptr;         // The search sets just their tokens, for Backend::embed.
  int32_t* parent_rows = nullptr;  // In the level before.
  SearchTree* searches = nullptr;

  constexpr int rows_each() const { return depth == 0 ? 1 : width; }
  constexpr int row_count() const { return segment_count * rows_each(); }
  constexpr int children_each() const { return depth == 0 ? root_width : width; }
  constexpr Range children() const {
    const int end = root_width + depth * width * width;
    return {end - rows_each() * children_each(), end};
  }

  // A sequence that gained no token keeps its draft, and its rows only pad.
  constexpr bool is_idle(int segment) const { return verdicts[segment].gained == 0; }

  GORGON_SHARED void start_row(int row, TokenId token) const {
    rows[row] = {};
    rows[row].token = token == kNoToken ? 0 : token;
  }
};

// Makes a row of each sequence's newest token.
struct PlantRoots {
  static constexpr int kThreads = 32;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  SearchLevel level;

  int teams() const { return level.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    if (!team.leads()) return;
    const SlotId slot = segments[index].slot;
    level.start_row(index, level.is_idle(index) ? kNoToken : table.history(slot)[table.slot(slot).kv_length]);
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
    float sum = 0;
    for_each(team, cols.size(), [&](int i) { sum += expf(scratch.logits[i] - scratch.largest); });
    sum = team.reduce(sum, Sum{});
    if (team.leads())
      top.candidates[top.logits.rows * top.tiles * top.k + index] = {scratch.largest + logf(sum), 0};
  }
};

// Adds each row's likeliest tokens to its sequence's search.
struct AddChildren {
  static constexpr int kThreads = 128;
  struct Scratch {
    TopSelector<kThreads> selector;
    Candidate best[SearchTree::kMaxRootWidth];
  };
  SearchLevel level;
  const Candidate* weighed = nullptr;  // From WeighTiles, one rank after the other.
  int parts = 1;
  int tiles = 0;
  const TokenId* token_map = nullptr;  // Optional.

  int teams() const { return level.row_count(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row, Scratch& scratch) const {
    if (level.is_idle(row / level.rows_each())) return;
    const int children = level.children_each();
    const int per_row = tiles * children;
    scratch.selector.select(
        team, parts * per_row, children,
        [&](int i) { return part(i / per_row)[row * per_row + i % per_row]; },
        [&](int rank, Candidate best) { scratch.best[rank] = best; });
    const float top = scratch.best[0].score;
    float total = 0;
    for_each(team, parts * tiles, [&](int i) {
      total += expf(part(i / tiles)[level.row_count() * per_row + row * tiles + i % tiles].score - top);
    });
    total = team.reduce(total, Sum{});

    SearchTree& search = level.searches[row / level.rows_each()];
    const int order = row % level.rows_each();
    const int parent = level.depth == 0 ? SearchTree::kRoot : search.expanded[order];
    const float above = level.depth == 0 ? 1 : search.nodes[parent].token.score;
    for_each(team, children, [&](int rank) {
      const Candidate best = scratch.best[rank];
      Candidate child = Candidate::none();
      // Even with logits that are not finite, no child may outrank its parent.
      if (best.id != kNoToken && above != kBanned) {
        child = {above * fminf(expf(best.score - top) / total, 1),
                 token_map != nullptr ? token_map[best.id] : best.id};
      }
      search.nodes[level.children().begin + order * children + rank] = {child, parent};
    });
  }

 private:
  constexpr const Candidate* part(int index) const {
    return weighed + int64_t{index} * level.row_count() * tiles * (level.children_each() + 1);
  }
};

// Sorts one level's nodes, likeliest first.
struct NodeRanking {
  static constexpr int kMostNodes = SearchTree::kMaxWidth * SearchTree::kMaxWidth;
  // The compiler reads these four at a time, and must not stray into `places` while that is written.
  alignas(16) float chances[round_up(kMostNodes, 4)];
  int places[kMostNodes];

  template <class Team>
  GORGON_SHARED void rank(const Team& team, const SearchTree& search, Range nodes) {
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
struct ExpandNodes {
  static constexpr int kThreads = 128;
  using Scratch = NodeRanking;
  SearchLevel level;
  SearchLevel next;

  int teams() const { return level.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& ranking) const {
    const int first_parent = index * level.rows_each();
    const int first_row = index * next.width;
    if (level.is_idle(index)) {
      for_each(team, next.width, [&](int i) {
        next.start_row(first_row + i, kNoToken);
        next.parent_rows[first_row + i] = first_parent;
      });
      return;
    }
    SearchTree& search = level.searches[index];
    const Range children = level.children();
    ranking.rank(team, search, children);
    for_each(team, children.size(), [&](int i) {
      if (ranking.places[i] >= next.width) return;
      const int row = first_row + ranking.places[i];
      search.expanded[ranking.places[i]] = children.begin + i;
      next.parent_rows[row] = first_parent + i / level.children_each();
      next.start_row(row, search.nodes[children.begin + i].token.id);
    });
  }
};

// Makes the likeliest nodes of all levels the draft. Ties go to the earlier node, so parents come first.
struct FillSearchedTree {
  static constexpr int kThreads = 256;
  struct Scratch {
    TopSelector<kThreads> selector;
    uint8_t places[SearchTree::kMaxNodes];  // In the draft; 0 for none.
  };
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  SearchLevel last;
  int drafts = 0;

  int teams() const { return last.segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    if (last.is_idle(index)) return;
    const SearchTree& search = last.searches[index];
    DraftTree& draft = table.slot(segments[index].slot).draft;
    const int nodes = last.children().end;
    for_each(team, nodes, [&](int i) { scratch.places[i] = 0; });
    scratch.selector.select(
        team, nodes, drafts,
        [&](int i) {
          return Candidate{search.nodes[i].token.score, i};
        },
        [&](int rank, Candidate best) {
          if (best.id != kNoToken) scratch.places[best.id] = static_cast<uint8_t>(rank + 1);
        });
    int kept = 0;
    for_each(team, nodes, [&](int i) {
      const int place = scratch.places[i];
      if (place == 0) return;
      const SearchTree::Node node = search.nodes[i];
      draft.tokens[place] = node.token.id;
      draft.chances[place] = node.token.score;
      draft.parents[place] =
          static_cast<int8_t>(node.parent == SearchTree::kRoot ? 0 : scratch.places[node.parent]);
      ++kept;
    });
    kept = team.reduce(kept, Sum{});
    if (team.leads()) draft.count = kept + 1;
  }
};

}  // namespace gorgon
