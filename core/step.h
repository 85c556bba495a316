#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "core/attention_window.h"
#include "core/ids.h"
#include "core/sampling_params.h"
#include "core/tree.h"

// All that passes between the scheduler and the workers. The scheduler knows bounds; only the
// device knows how long a sequence is, so the next step can be planned while this one runs.
namespace gorgon {

inline constexpr int kNoLogprobs = -1;
inline constexpr int kMaxDraftLogitRows = 16;  // In one step.

// How far past max_seq_len a slot may be driven by steps that were planned before it ended.
inline constexpr int kSlotOverrun = 2 * kMaxStepTokens + kMaxTreeNodes;

// The scalar options of one sequence, as the device reads them.
struct SamplerSettings {
  uint64_t seed = 0;
  int32_t choice_index = 0;
  int32_t prompt_length = 0;  // Tokens from here on are output, also after a preemption.
  int32_t min_tokens = 0;     // Until then, the end tokens are banned.
  float temperature = 0;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float top_p_decay = 1;
  float top_p_min = 0;
  TokenId top_p_reset_id = kNoToken;
  float repetition_penalty = 1;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  int32_t no_repeat_ngram_size = 0;
  int32_t logprobs = kNoLogprobs;  // Alternatives per output token.
  int32_t prompt_logprobs = kNoLogprobs;
  float draft_threshold = 0;  // With draft logits: accept if p / q is at least this. 0: the lossless rule.
  bool penalize_prompt = false;
  bool normalize_logprobs = false;
  bool score_processed = false;  // For beams: logprobs include bias, penalties and bans.
  Acceptance acceptance = Acceptance::Exact;
};

// Gives a slot to a sequence, or rewrites the one it holds. It has no draft afterwards.
// The slot's page table is left as it is.
struct Admission {
  SlotId slot{};
  SamplerSettings sampler;
  std::vector<TokenId> tokens;        // The prompt, any output so far, and any drafts from the caller.
  int32_t cached = 0;                 // Leading tokens whose KV is in place; less than tokens.size().
  std::vector<TokenBias> logit_bias;  // Each token at most once.
  std::vector<TokenId> end_tokens;
  std::vector<std::vector<TokenId>> bad_words;
  AttentionWindow window = {};  // Of size 0: the limits'.
  MedusaTree tree = {};         // Empty: the drafter's own.
};

// Positions [index * kPageTokens, (index + 1) * kPageTokens) of the slot live in `page`.
struct PageEdit {
  SlotId slot{};
  int32_t index = 0;
  PageId page{};
};

// The copies of one plan run at once: no page may be both a source and a target.
struct PageCopy {
  PageId from{};
  PageId to{};
};

enum class SegmentKind : int32_t {
  // The slot's last token and the best `rows - 1` nodes of its draft. One row is plain decoding.
  // It writes KV at [length, length + rows), where length counts all tokens but the last.
  Tree,
  // The slot's next `rows` known tokens.
  Chain,
};

struct Segment {
  SlotId slot{};
  SegmentKind kind = SegmentKind::Tree;
  int32_t rows = 1;
  // How many of the last rows get logits: all of a tree's, any number of a chain's. A chain that
  // reaches the slot's last token must sample that row, and the slot grows by the token drawn.
  int32_t sampled_rows = 1;
  // The chain's first sampled rows that are judged against the next rows of StepPlan::draft_logits.
  int32_t draft_logit_rows = 0;
};

// Applied in the order of its fields.
struct StepPlan {
  std::vector<Admission> admissions;
  std::vector<PageEdit> page_edits;  // At most one for each slot and index.
  std::vector<PageCopy> page_copies;
  std::vector<Segment> segments;    // At least one; trees before chains; each slot at most once.
  std::vector<float> draft_logits;  // [rows, vocab]
  // How many nodes, with the root, to draft for each sequence that gains a token. A tree may have as many
  // rows as were drafted in the step that gave its slot its last token.
  int32_t draft_nodes = 1;
  // Some sequence follows a grammar. submit() then queues only the forward pass, and sample() the rest.
  bool masked = false;
};

inline constexpr int32_t kNoMask = -1;
inline constexpr int32_t kUnreachable = -2;  // A draft that may not be accepted, as it has no mask.
inline constexpr int kMaxForcedTokens = 2 * kMaxStepTokens;

constexpr int mask_words(int vocab_size) { return ceil_div(vocab_size, 32); }
constexpr bool mask_allows(const uint32_t* mask, TokenId token) {
  return (mask[token / 32] >> token % 32 & 1U) != 0;
}

// Tokens that a grammar forces. A sequence's first run, which may be empty, comes next. Each later one
// follows a free value, and its first token is a guess of how that ends.
struct ForcedRun {
  SlotId slot{};
  int32_t length = 0;
  TokenId tokens[kMaxForcedTokens] = {};
};

// What the grammars allow in one step.
struct StepMasks {
  std::vector<uint32_t> words;     // [mask, mask_words]. A set bit allows a token.
  std::vector<int32_t> row_masks;  // For each sampled row of the plan: a mask's index, or one of the above.
  std::vector<ForcedRun> forced_runs;  // Only for drafting. At most kMaxForcedRuns for each segment.
};

inline constexpr int kMaxForcedRuns = 4;

struct TokenLogprob {
  TokenId token = kNoToken;
  float logprob = 0;
};

struct TokenScore {
  float logprob = 0;
  std::vector<TokenLogprob> top;  // Best first; shorter than asked if the rest is banned.
  float raw_logprob = 0;          // Differs from `logprob` only where that is normalized or for beams.
};

struct DraftNode {
  TokenId token = 0;
  int32_t parent = 0;
};

struct SegmentResult {
  // A tree: its accepted drafts, then one more token. The device heeds no end token or length limit.
  // A chain: one token for each sampled row. That is the known next token where it is part of the
  // prompt, else the model's choice, which for an accepted draft of the caller equals the draft.
  // kNoToken: every token was banned, or the logits were not finite.
  std::vector<TokenId> tokens;
  std::vector<int32_t> accepted_nodes;  // A tree's accepted drafts, as node indices.
  // One for each token, or none if the sequence asks for neither kind of logprobs.
  std::vector<TokenScore> scores;
  // In a masked step: the slot's next draft, from node 1 on.
  std::vector<DraftNode> draft = {};
  int padding_rows = 0;  // A tree's last rows, for which nothing had been drafted.
};

struct StepResult {
  std::vector<SegmentResult> segments;  // In the plan's order.
  double seconds = 0;                   // How long the workers were busy with this step.
  bool recorded = false;  // That time includes recording a graph, which later steps of this shape are spared.
};

// What the workers can take, the same on every rank.
struct StepLimits {
  int vocab_size = 0;
  int max_seq_len = 0;
  int slot_count = 0;
  int page_count = 0;
  int max_rows = 0;             // Over all segments of a step.
  int max_sampled_rows = 0;     // Likewise; at least slot_count and kMaxTreeNodes.
  int steps_in_flight = 1;      // 1 or 2: how many steps may be submitted and not yet collected.
  AttentionWindow window = {};  // A sequence may have a smaller one.
  // The estimated chance that each node of a draft is accepted. Just the root, if nothing drafts.
  std::vector<float> node_chances{1.0F};
  TreeChoice tree_choice = {};
};

// The most tokens that a prompt and its answer may have together.
inline int context_length(const StepLimits& limits, AttentionWindow window) {
  const bool fits = window.working_pages(limits.max_seq_len) <= limits.page_count;
  return fits ? limits.max_seq_len : limits.page_count * kPageTokens;
}

// Runs steps in the order given. Throws if the workers have failed.
class StepRunner {
 public:
  virtual ~StepRunner() = default;
  virtual const StepLimits& limits() const = 0;
  virtual void submit(const StepPlan& plan) = 0;
  // Must follow a masked plan before the next is submitted. Earlier steps may be collected in between.
  virtual void sample(const StepMasks& /*masks*/) { throw std::logic_error("this runner takes no masks"); }
  virtual StepResult collect() = 0;  // Waits for the oldest submitted step.
};

}  // namespace gorgon
