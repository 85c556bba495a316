#pragma once

#include "worker/drafters/recurrent/gated_weights.h"
#include "worker/drafters/recurrent/plain_norm.h"
#include "worker/drafters/searching_drafter.h"

namespace gorgon {

// Predicts with Gorgon's own recurrent heads. It multiplies the model's two tables by their projections once,
// so that no level reads a matrix as wide as the model: at 70B, an eighth of the bytes.
class GatedDrafter : public SearchingDrafter {
 public:
  GatedDrafter(const GatedWeights& weights, const DrafterSetup& setup);

 private:
  void predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) override;
  // Returns the first states.
  Matrix read_hidden_states(const DraftContext& context);

  GatedWeights weights_;
  TokenId first_token_;
  Matrix embedding_;  // [this rank's vocabulary, width]
  Matrix lm_head_;    // [this rank's draft vocabulary, width]

  Matrix hidden_;
  PlainNorm hidden_norm_;
  Matrix normed_hidden_;
  Matrix from_hidden_;
  Matrix summed_;      // As wide as the model, since the peer exchange takes no other rows.
  Matrix from_token_;  // Its first columns.
  Matrix from_state_;
  PlainNorm norm_;
  Matrix delta_;
  Matrix normed_;  // After a level, its states.
  Matrix gate_up_;
  Matrix gated_;
};

}  // namespace gorgon
