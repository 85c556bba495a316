#pragma once

#include "kernels/shared/sampling_ops.h"

namespace gorgon {

// Finds each segment's true path and appends its tokens to the slot. Every row already knows the token
// that plain decoding would put after it, so a draft is right exactly if it equals its parent's.
struct Verify {
  static constexpr int kThreads = kMaxTreeNodes;
  struct Scratch {
    TokenId drafted[kMaxTreeNodes];
    TokenId chosen[kMaxTreeNodes];
    int parents[kMaxTreeNodes];
    float logprobs[kMaxTreeNodes];  // Typical acceptance only: of the draft, then of the path to it.
  };
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  int segment_count = 0;
  Matrix processed;
  const Distribution* distributions = nullptr;
  const SampledRow* sampled = nullptr;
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
  }

 private:
  static GORGON_SHARED void append(Slot& slot, TokenId* history, TokenId token) {
    // The sequence is about to be failed, but a step that is already queued may still embed this.
    history[slot.token_count++] = token == kNoToken ? 0 : token;
    slot.draft.count = 1;
  }

  template <class Team>
  GORGON_SHARED void advance_chain(const Team& team, int index, const PlacedSegment& segment) const {
    for_each(team, segment.sampled_rows, [&](int i) { outcomes[segment.first_sampled + i].kept = 1; });
    if (!team.leads()) return;
    Slot& slot = table.slot(segment.slot);
    slot.kv_length += segment.rows;
    if (slot.kv_length < slot.token_count) return;
    last_rows[index] = segment.first_sampled + segment.sampled_rows - 1;
    verdicts[index].gained = 1;
    append(slot, table.history(segment.slot), outcomes[last_rows[index]].token);
  }

  template <class Team>
  GORGON_SHARED void verify_tree(const Team& team, int index, const PlacedSegment& segment,
                                 Scratch& tree) const {
    Slot& slot = table.slot(segment.slot);
    const int first = segment.first_sampled;
    const bool typical = slot.sampler.acceptance == Acceptance::Typical && !is_greedy(slot.sampler);
    for_each(team, segment.rows, [&](int node) {
      tree.drafted[node] = slot.draft.token(node);
      tree.parents[node] = slot.draft.parent(node);
      tree.chosen[node] = outcomes[first + node].token;
      if (!typical || node == 0) return;
      const Distribution& next = distributions[first + tree.parents[node]];
      const float logprob =
          next.logprob(processed.row<float>(first + tree.parents[node])[tree.drafted[node]]);
      tree.logprobs[node] = node < slot.draft.count && logprob > next.typical_floor ? logprob : kBanned;
    });
    team.sync();
    if (!team.leads()) return;

    const int last = typical ? longest_typical_path(tree, segment) : matching_path(tree, segment.rows);
    const int depth = sampled[first + last].draft_count;
    Verdict& verdict = verdicts[index];
    verdict.gained = depth + 1;
    for (int node = last, level = depth; level >= 0; node = tree.parents[node], --level)
      verdict.nodes[level] = node;
    for (int level = 0; level <= depth; ++level) {
      const TokenId token = level < depth ? tree.drafted[verdict.nodes[level + 1]] : tree.chosen[last];
      outcomes[first + verdict.nodes[level]] = {token, 1};
      append(slot, table.history(segment.slot), token);
    }
    slot.kv_length += depth + 1;
    last_rows[index] = first + last;
  }

  static GORGON_SHARED int matching_path(const Scratch& tree, int nodes) {
    int last = 0;
    for (int node = 1; node < nodes; ++node) {
      if (tree.parents[node] == last && tree.drafted[node] == tree.chosen[last]) last = node;
    }
    return last;
  }

  // Ties go to the likelier path.
  GORGON_SHARED int longest_typical_path(Scratch& tree, const PlacedSegment& segment) const {
    int last = 0;
    tree.logprobs[0] = 0;
    for (int node = 1; node < segment.rows; ++node) {
      tree.logprobs[node] += tree.logprobs[tree.parents[node]];
      if (tree.logprobs[node] == kBanned) continue;
      const int deeper = sampled[segment.first_sampled + node].draft_count -
                         sampled[segment.first_sampled + last].draft_count;
      if (deeper > 0 || (deeper == 0 && tree.logprobs[node] > tree.logprobs[last])) last = node;
    }
    return last;
  }
};

}  // namespace gorgon
