#pragma once

#include "core/step.h"

// The device's own record of every running sequence. Only here are lengths exact.
namespace gorgon {

// Node 0 is the root, the slot's last token. Nodes come best first and parents first.
struct DraftTree {
  int32_t count = 1;
  TokenId tokens[kMaxTreeNodes] = {};
  float chances[kMaxTreeNodes] = {};
  int8_t parents[kMaxTreeNodes] = {};

  // A step may ask for more nodes than were drafted. The rest are arbitrary children of the root.
  constexpr TokenId token(int node) const { return node < count ? tokens[node] : 0; }
  constexpr int parent(int node) const { return node < count ? parents[node] : 0; }
};

constexpr bool penalizes(const SamplerSettings& sampler) {
  return sampler.repetition_penalty != 1 || sampler.presence_penalty != 0 || sampler.frequency_penalty != 0;
}

struct Slot {
  SamplerSettings sampler;
  int32_t kv_length = 0;
  int32_t token_count = 0;
  int32_t bias_count = 0;
  int32_t end_token_count = 0;
  int32_t bad_word_count = 0;
  Range indexed;                // The positions in its OutputIndex.
  int32_t indexed_restart = 0;  // The position after the last top_p_reset_id among them.
  AttentionWindow window;
  int32_t tree_nodes = 0;         // Of a tree of its own.
  int32_t has_drafter_state = 0;  // For a drafter that keeps something for each slot, and must start anew.
  DraftTree draft;
};

// The lists that few requests have; their lengths are in the Slot.
struct TokenRules {
  TokenBias biases[kMaxLogitBiases];
  TokenId end_tokens[kMaxEndTokens] = {};
  int32_t bad_word_starts[kMaxBadWords + 1] = {};
  TokenId bad_word_tokens[kMaxBadWordTokens] = {};
  TreeNode tree[kMaxTreeNodes];
};

struct SlotTable {
  Slot* slots = nullptr;
  TokenRules* token_rules = nullptr;
  TokenId* histories = nullptr;   // [slot, positions]
  PageId* page_tables = nullptr;  // [slot, positions / kPageTokens]
  int64_t positions = 0;
  // These serve only where the engine has an attention window, and so no bound on lengths.
  int32_t* output_indices = nullptr;  // See OutputIndex.
  int32_t vocab_size = 0;
  int32_t lookup_reach = INT32_MAX;  // How far back drafts are looked up.

  constexpr Slot& slot(SlotId id) const { return slots[static_cast<int>(id)]; }
  constexpr TokenRules& rules(SlotId id) const { return token_rules[static_cast<int>(id)]; }
  constexpr TokenId* history(SlotId id) const { return histories + static_cast<int>(id) * positions; }
  constexpr PageId* pages(SlotId id) const {
    return page_tables + static_cast<int>(id) * (positions / kPageTokens);
  }
};

// A plan's segment, with its place in the step. One that only pads the step has no rows.
struct PlacedSegment : Segment {
  int32_t first_row = 0;
  int32_t first_sampled = 0;
  int32_t first_draft_logits = 0;

  // The places follow from the earlier segments, so whole lists can be compared by the rest.
  constexpr bool operator==(const PlacedSegment& other) const {
    return slot == other.slot && kind == other.kind && rows == other.rows &&
           sampled_rows == other.sampled_rows && draft_logit_rows == other.draft_logit_rows &&
           first_row == other.first_row;
  }
};

// What the sampler needs to know about a row that gets logits.
struct SampledRow {
  SlotId slot{};
  int32_t known = 0;  // The row follows this many tokens of the slot's history, then `drafts`. 0: padding.
  int32_t draft_count = 0;
  TokenId drafts[kMaxDraftDepth] = {};
  int32_t draft_logits_row = -1;

  // The position of the token that this row predicts.
  constexpr int length() const { return known + draft_count; }
};

// The tokens that a row follows. Every option that looks back reads this, so that a draft counts
// its ancestors just as plain decoding would count its past.
struct RowHistory {
  const TokenId* history;
  const SampledRow& row;

  constexpr int size() const { return row.length(); }
  constexpr TokenId operator[](int position) const {
    return position < row.known ? history[position] : row.drafts[position - row.known];
  }
};

// The token that follows a sampled row, and whether the row turned out to be on the true path.
struct Outcome {
  TokenId token = kNoToken;
  int16_t kept = 0;
  int16_t pads = 0;  // The step asked for more of a tree than was drafted.
};

// What one step did to a segment's sequence.
struct Verdict {
  int32_t gained = 0;  // Tokens.
  int32_t old_kv_length = 0;
  int32_t nodes[kMaxStepTokens] = {};  // The accepted path, by depth.
};

}  // namespace gorgon
