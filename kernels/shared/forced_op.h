#pragma once

#include "kernels/shared/draft_merge.h"

namespace gorgon {

// Puts what a grammar forces next at the top of a sequence's draft. The host cannot do so, as it learns how a
// step ended only after it has queued the next. So it sends runs for the likely endings.
struct MergeForced {
  static constexpr int kThreads = 128;
  static constexpr float kChance = 0.98F;  // The model may still cut the text into other tokens.
  using Scratch = DraftMerge;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  const ForcedRun* runs = nullptr;
  int run_count = 0;
  int node_limit = 0;

  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& merge) const {
    const int gained = verdicts[index].gained;
    if (gained == 0) return;
    const SlotId id = segments[index].slot;
    Slot& slot = table.slot(id);
    const TokenId* end = table.history(id) + slot.token_count;

    // The run that has matched the most tokens so far.
    Candidate best = Candidate::none();
    for_each(team, run_count, [&](int which) {
      const ForcedRun& forced = runs[which];
      for (int matched = 1; forced.slot == id && matched <= gained && matched < forced.length; ++matched) {
        int equal = 0;
        while (equal < matched && forced.tokens[equal] == end[equal - matched]) ++equal;
        if (equal == matched) best = Best{}(best, {static_cast<float>(matched), which});
      }
    });
    best = team.reduce(best, Best{});
    if (best.id == kNoToken) return;

    const auto matched = static_cast<int>(best.score);
    int count = merge.load(team, slot.draft);
    team.sync();
    count = merge.add_chain(team, count, runs[best.id].tokens + matched, runs[best.id].length - matched, 1,
                            [](int /*depth*/) { return kChance; });
    merge.store(team, count, node_limit, slot.draft);
  }
};

}  // namespace gorgon
