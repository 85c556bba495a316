#pragma once

#include "kernels/shared/selection.h"
#include "kernels/shared/slot_table.h"

namespace gorgon {

// Looks for earlier places where a sequence ended as it does now, and merges what followed there
// into its draft. The likeliest nodes of both are kept, and none twice.
struct MergeLookups {
  static constexpr int kThreads = 256;
  static constexpr int kLookups = 4;
  static constexpr int kLongestMatch = 12;
  static constexpr int kMaxNodes = kMaxTreeNodes + kLookups * kMaxDraftDepth;
  struct Scratch {
    TopSelector<kThreads> selector;
    Candidate matches[kLookups];
    TokenId continuation[kMaxDraftDepth];
    TokenId tokens[kMaxNodes];
    int parents[kMaxNodes];
    float chances[kMaxNodes];
    int places[kMaxNodes];
  };
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  int node_limit = 0;

  // A rough chance that a match of this length goes on. It only ranks nodes.
  static constexpr float chance_of(float matched) { return matched / (matched + 2.5F); }

  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& tree) const {
    if (verdicts[index].gained == 0) return;
    Slot& slot = table.slot(segments[index].slot);
    const TokenId* history = table.history(segments[index].slot);
    const int length = slot.token_count;
    int count = slot.draft.count;
    for_each(team, count, [&](int node) {
      tree.tokens[node] = slot.draft.tokens[node];
      tree.parents[node] = node == 0 ? -1 : slot.draft.parents[node];
      tree.chances[node] = node == 0 ? 1 : slot.draft.chances[node];
    });

    // A candidate's id is its distance from the end, so ties go to the most recent.
    const auto match_at = [&](int i) {
      const int distance = i + 1;
      int matched = 0;
      while (matched < kLongestMatch && matched + distance < length &&
             history[length - 1 - matched] == history[length - 1 - matched - distance]) {
        ++matched;
      }
      return matched == 0 ? Candidate::none() : Candidate{static_cast<float>(matched), distance};
    };
    tree.selector.select(team, length - 1, kLookups, match_at,
                         [&](int rank, Candidate match) { tree.matches[rank] = match; });

    float trust = 1;
    for (int rank = 0; rank < kLookups && tree.matches[rank].id != kNoToken; ++rank, trust /= 2) {
      const Candidate match = tree.matches[rank];
      // A continuation that runs into the present repeats itself.
      for_each(team, kMaxDraftDepth,
               [&](int i) { tree.continuation[i] = history[length - match.id + i % match.id]; });
      team.sync();
      count = insert_continuation(team, match.score, trust, count, tree);
    }
    keep_likeliest(team, count, tree, slot.draft);
  }

 private:
  template <class Team>
  GORGON_SHARED int insert_continuation(const Team& team, float matched, float chance, int count,
                                        Scratch& tree) const {
    int parent = 0;
    for (int depth = 0; depth < kMaxDraftDepth && depth + 1 < node_limit; ++depth) {
      const TokenId token = tree.continuation[depth];
      int node = 0;
      for_each(team, count, [&](int other) {
        if (tree.parents[other] == parent && tree.tokens[other] == token) node = other;
      });
      node = team.reduce(node, Max{});
      const bool known = node != 0;
      if (!known) node = count++;
      chance *= chance_of(matched + static_cast<float>(depth));
      if (team.leads()) {
        const float before = known ? tree.chances[node] : 0;
        tree.tokens[node] = token;
        tree.parents[node] = parent;
        // No node may outrank its parent, or a prefix of the order would not be a tree.
        tree.chances[node] = fminf(before + (1 - before) * chance, tree.chances[parent]);
      }
      team.sync();
      parent = node;
    }
    return count;
  }

  template <class Team>
  GORGON_SHARED void keep_likeliest(const Team& team, int count, Scratch& tree, DraftTree& draft) const {
    for_each(team, count, [&](int node) {
      int place = 0;
      for (int other = 0; other < count; ++other) {
        place += Candidate{tree.chances[other], other}.beats({tree.chances[node], node}) ? 1 : 0;
      }
      tree.places[node] = place;
    });
    team.sync();
    for_each(team, count, [&](int node) {
      const int place = tree.places[node];
      if (node == 0 || place >= node_limit) return;
      draft.tokens[place] = tree.tokens[node];
      draft.parents[place] = static_cast<int8_t>(tree.places[tree.parents[node]]);
      draft.chances[place] = tree.chances[node];
    });
    if (team.leads()) draft.count = count < node_limit ? count : node_limit;
  }
};

}  // namespace gorgon
