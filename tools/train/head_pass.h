#pragma once

#include <span>
#include <vector>

#include "comm/collectives/collectives.h"
#include "kernels/shared/training_ops.h"
#include "tools/train/conversations/conversation.h"
#include "worker/drafters/medusa/medusa_weights.h"

namespace gorgon {

// Runs Medusa heads, one at a time, over a batch of hidden states whose continuations are known.
// It keeps what the way back needs. Every rank makes the same calls.
class HeadPass {
 public:
  // One row of a batch.
  struct Example {
    const Conversation* conversation = nullptr;
    int32_t position = 0;
    int32_t state_row = 0;  // Where its hidden state is.
  };

  // `rows` is a multiple of kRowCountAlignment.
  HeadPass(const MedusaWeights& weights, int rows, DType activations, Backend& backend,
           Collectives& collectives);

  // Starts a batch of at most rows() examples. Rows beyond them have no target.
  void load(const Matrix& states, std::span<const Example> examples);
  // Valid until the next call.
  ScoredLogits forward(int head);
  // [head, row]: how many tokens the head puts before its target. It waits for the backend.
  std::vector<float> rank_targets();

  int heads() const { return weights_->heads; }
  int rows() const { return logits_.rows; }
  // False past the end of the reply, and for a token outside the draft vocabulary.
  bool has_target(int head, int row) const { return host_targets_[head * rows() + row] != kNoToken; }
  int target_count() const;
  size_t memory_bytes() const { return arena_.total_bytes(); }
  const Matrix& block_input(int block) const { return states_[block]; }
  const Matrix& block_product(int block) const { return products_[block]; }

 private:
  void multiply(const Matrix& in, const Matrix& weight, const Matrix& out);

  const MedusaWeights* weights_;
  Backend* backend_;
  Collectives* collectives_;
  Arena arena_;
  std::vector<TokenId> draft_ids_;  // By real id; empty if the vocabulary is whole.
  Range vocab_;
  std::vector<Matrix> states_;  // Before each block, and after the last.
  std::vector<Matrix> products_;
  Matrix quantized_;
  Matrix logits_;
  Matrix ranks_;
  LogitSummary* own_summaries_;
  LogitSummary* summaries_;
  int32_t* state_rows_;
  TokenId* targets_;  // [head, row]
  std::vector<TokenId> host_targets_;
};

}  // namespace gorgon
