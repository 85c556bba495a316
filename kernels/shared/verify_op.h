#pragma once

#include "kernels/shared/sampling_ops.h"

namespace gorgon {

constexpr bool accepts_typical(const SamplerSettings& sampler) {
  return sampler.acceptance == Acceptance::Typical && !is_greedy(sampler);
}

// Gives each draft its logprob if that is typical, else kBanned. The rank that owns the parent's row does
// so, and all others write 0, so that a sum over the ranks has every merit.
struct WeighTypicalDrafts {
  static constexpr int kThreads = kMaxTreeNodes;
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  int segment_count = 0;
  Range owned;       // Sampled rows.
  Matrix processed;  // These two are of the owned rows.
  const Distribution* distributions = nullptr;
  float* merits = nullptr;  // By sampled row.

  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const PlacedSegment segment = segments[index];
    if (segment.rows == 0 || !accepts_typical(table.slot(segment.slot).sampler)) return;
    const DraftTree& draft = table.slot(segment.slot).draft;
    for_each(team, segment.rows - 1, [&](int earlier) {
      const int node = earlier + 1;
      const int parent_row = segment.first_sampled + draft.parent(node);
      float merit = 0;
      if (owned.contains(parent_row)) {
        const Distribution& next = distributions[parent_row - owned.begin];
        const float logprob = next.logprob(processed.row<float>(parent_row - owned.begin)[draft.token(node)]);
        merit = node < draft.count && logprob > next.typical_floor ? logprob : kBanned;
      }
      merits[segment.first_sampled + node] = merit;
    });
  }
};

// Finds each segment's true path and appends its tokens to the slot. Every row already knows the token
// that plain decoding would put after it, so a draft is right exactly if it equals its parent's.
struct Verify {
  static constexpr int kThreads = kMaxTreeNodes;
  struct Scratch {
    TokenId drafted[kMaxTreeNodes];
    TokenId chosen[kMaxTreeNodes];
    int parents[kMaxTreeNodes];
    float merits[kMaxTreeNodes];  // kBanned for a wrong draft; else 0, or its logprob if typical.
  };
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  int segment_count = 0;
  const float* typical_merits = nullptr;
  RowMasks masks = {};

  Outcome* outcomes = nullptr;
  Verdict* verdicts = nullptr;
  int32_t* last_rows = nullptr;  // The sampled row that gave each segment its newest token, else 0.

  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    const PlacedSegment segment = segments[index];
    if (team.leads()) {
      verdicts[index] = {.old_kv_length = segment.rows == 0 ? 0 : table.slot(segment.slot).kv_length};
      last_rows[index] = 0;
    }
    if (segment.rows == 0) return;
    if (segment.kind == SegmentKind::Tree) {
      verify_tree(team, index, segment, scratch);
    } else {
      advance_chain(team, index, segment);
    }
    team.sync();
    if (verdicts[index].gained > 0) OutputIndex(table, segment.slot).catch_up(team);
  }

 private:
  // The longest wins, then the likeliest.
  struct Path {
    int depth;
    Candidate end;

    static constexpr Path better(Path a, Path b) {
      return (a.depth == b.depth ? b.end.beats(a.end) : b.depth > a.depth) ? b : a;
    }
  };

  // After kNoToken the sequence is failed, but a step that is already queued may still embed something.
  static constexpr TokenId embeddable(TokenId token) { return token == kNoToken ? 0 : token; }

  template <class Team>
  GORGON_SHARED void advance_chain(const Team& team, int index, const PlacedSegment& segment) const {
    for_each(team, segment.sampled_rows, [&](int i) { outcomes[segment.first_sampled + i].kept = 1; });
    if (!team.leads()) return;
    Slot& slot = table.slot(segment.slot);
    slot.kv_length += segment.rows;
    if (slot.kv_length < slot.token_count) return;
    last_rows[index] = segment.first_sampled + segment.sampled_rows - 1;
    verdicts[index].gained = 1;
    table.history(segment.slot)[slot.token_count++] = embeddable(outcomes[last_rows[index]].token);
    slot.draft.count = 1;
  }

  template <class Team>
  GORGON_SHARED void judge_drafts(const Team& team, const PlacedSegment& segment, Scratch& tree) const {
    const Slot& slot = table.slot(segment.slot);
    const bool typical = accepts_typical(slot.sampler);
    for_each(team, segment.rows, [&](int node) {
      tree.drafted[node] = slot.draft.token(node);
      tree.parents[node] = slot.draft.parent(node);
      tree.chosen[node] = outcomes[segment.first_sampled + node].token;
      outcomes[segment.first_sampled + node].pads = node >= slot.draft.count ? 1 : 0;
    });
    team.sync();
    for_each(team, segment.rows - 1, [&](int draft) {
      const int node = draft + 1;
      tree.merits[node] = tree.drafted[node] == tree.chosen[tree.parents[node]] ? 0 : kBanned;
      if (typical) tree.merits[node] = typical_merits[segment.first_sampled + node];
      if (node >= slot.draft.count || masks.index(segment.first_sampled + node) == kUnreachable)
        tree.merits[node] = kBanned;
    });
    team.sync();
  }

  template <class Team>
  GORGON_SHARED void verify_tree(const Team& team, int index, const PlacedSegment& segment,
                                 Scratch& tree) const {
    Slot& slot = table.slot(segment.slot);
    const int known = slot.token_count;
    judge_drafts(team, segment, tree);
    Path best{0, {0, 0}};
    for_each(team, segment.rows, [&](int node) {
      Path path{0, {0, node}};
      for (int above = node; above != 0; above = tree.parents[above], ++path.depth)
        path.end.score += tree.merits[above];
      if (path.end.score != kBanned) best = Path::better(best, path);
    });
    best = team.reduce(best, [](Path a, Path b) { return Path::better(a, b); });

    for_each(team, best.depth + 1, [&](int depth) {
      int node = best.end.id;
      TokenId token = tree.chosen[node];
      for (int level = best.depth; level > depth; --level, node = tree.parents[node])
        token = tree.drafted[node];
      verdicts[index].nodes[depth] = node;
      outcomes[segment.first_sampled + node] = {token, 1};
      table.history(segment.slot)[known + depth] = embeddable(token);
    });
    if (!team.leads()) return;
    verdicts[index].gained = best.depth + 1;
    last_rows[index] = segment.first_sampled + best.end.id;
    slot.kv_length = known + best.depth;
    slot.token_count = known + best.depth + 1;
    slot.draft.count = 1;
  }
};

}  // namespace gorgon
