#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "coordinator/text/grammar/grammar.h"
#include "core/step.h"

namespace gorgon {

// What one walk of a Guide is asked for.
struct WalkOrder {
  std::vector<TokenId> new_tokens = {};  // Of the output, since the last walk.
  std::vector<DraftNode> draft = {};
  bool is_chain = false;  // The draft is one path, and the next draft starts from its end.
  bool finds_forced = false;
  bool finds_rest = false;
  // No draft's mask is begun after this.
  std::chrono::steady_clock::time_point deadline = {};
};

// The masks for a sequence's last token and its draft.
struct TreeMasks {
  std::vector<uint32_t> words;
  std::vector<size_t> digests;      // Of each mask.
  std::vector<int32_t> node_masks;  // An index of those, or kUnreachable. The root's is 0.
  std::vector<ForcedRun> forced_runs;
  // The rest of the answer, with its end token, if no mask on the way leaves a choice. No draft is walked
  // then.
  std::vector<TokenId> forced_rest;
  double root_seconds = 0;  // Until the first mask was made.
  std::string failure;
};

// Follows one sequence through its grammar. A mask depends only on the tokens before it, so the answer is the
// same with any draft. One thread uses it at a time.
class Guide {
 public:
  // See PreparedRequest for the end tokens.
  Guide(const grammar::Grammar& grammar, Tokenizer tokenizer, std::vector<TokenId> end_tokens,
        TokenId usual_end, int vocab_size);

  // Fills masks(). If it takes far too long, that has a failure, and keeps it.
  void walk(const WalkOrder& order);
  const TreeMasks& masks() const { return masks_; }

 private:
  void walk_draft(const WalkOrder& order);
  int32_t add_mask();
  void keep_usual_spelling(std::span<uint32_t> mask);
  void allow_ends(std::span<uint32_t> mask) const;
  TokenId only_token(int32_t mask) const;
  bool forced_text_may_end();
  std::vector<TokenId> find_rest(std::chrono::steady_clock::time_point deadline);
  void find_forced();
  int finish_value();
  std::string text_after_value();
  ForcedRun run_of(const std::string& text) const;

  grammar::Matcher matcher_;
  Tokenizer tokenizer_;
  std::vector<TokenId> end_tokens_;
  TokenId usual_end_;
  int vocab_size_;
  size_t words_each_;
  TreeMasks masks_;
};

}  // namespace gorgon
