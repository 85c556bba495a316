#pragma once

#include "kernels/shared/draft_merge.h"

namespace gorgon {

// Looks for earlier places where a sequence ended as it does now, and merges what followed there
// into its draft.
struct MergeLookups {
  static constexpr int kThreads = 256;
  static constexpr int kLookups = DraftMerge::kMaxChains;
  static constexpr int kLongestMatch = 12;
  struct Scratch {
    TopSelector<kThreads> selector;
    Candidate matches[kLookups];
    TokenId continuation[kMaxDraftDepth];
    DraftMerge merge;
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
    if (slot.tree_nodes > 0) return;  // Whoever names a tree gets that tree.
    const TokenId* history = table.history(segments[index].slot);
    const int length = slot.token_count;
    int count = tree.merge.load(team, slot.draft);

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
    tree.selector.select(team, length - 1 < table.lookup_reach ? length - 1 : table.lookup_reach, kLookups,
                         match_at, [&](int rank, Candidate match) { tree.matches[rank] = match; });

    float trust = 1;
    for (int rank = 0; rank < kLookups && tree.matches[rank].id != kNoToken; ++rank, trust /= 2) {
      const Candidate match = tree.matches[rank];
      // A continuation that runs into the present repeats itself.
      for_each(team, kMaxDraftDepth,
               [&](int i) { tree.continuation[i] = history[length - match.id + i % match.id]; });
      team.sync();
      count = tree.merge.add_chain(team, count, tree.continuation, node_limit - 1, trust, [&](int depth) {
        return chance_of(match.score + static_cast<float>(depth));
      });
    }
    tree.merge.store(team, count, node_limit, slot.draft);
  }
};

}  // namespace gorgon
