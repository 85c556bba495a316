#pragma once

#include <vector>

#include "core/io/json_file.h"
#include "worker/drafters/medusa/medusa_weights.h"
#include "worker/drafters/searching_drafter.h"

// Apple's ReDrafter. With h the model's hidden state, e the embedding of a path's newest token, and s = 0:
//
//   s = SiLU(rnn_w e + rnn_u s + bias), or s + e if it has no RNN
//   x = input_proj [h; s] + bias, or [h; s] if that is wide enough
//   x += SiLU(linear x + bias) for each block, and the logits are its own lm_head times x
namespace gorgon {

class Checkpoint;

// Whole on every rank, apart from `lm_head`. None is FP8.
struct ReDrafterWeights {
  Matrix rnn_w;  // These three are optional together.
  Matrix rnn_u;
  const float* rnn_bias = nullptr;
  Matrix input_proj;  // And these two.
  const float* input_bias = nullptr;
  std::vector<MedusaBlock> blocks;
  Matrix lm_head;  // [this rank's vocabulary, exit_dim]
};

// `names` tells which of the known spellings its tensors have, and may be null. Throws InputError.
ReDrafterWeights gather_redrafter(WeightSource& source, const JsonField& config, const Checkpoint* names,
                                  const Model& model);

class ReDrafter : public SearchingDrafter {
 public:
  ReDrafter(const ReDrafterWeights& weights, const DrafterSetup& setup);

 private:
  void predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) override;
  void advance_states(const SearchLevel& level);
  // [h; s], in the width of the blocks.
  Matrix enter_blocks(const SearchLevel& level);

  ReDrafterWeights weights_;
  const Model* model_;
  Matrix hidden_;
  Matrix embedded_;
  Matrix from_token_;
  Matrix from_state_;
  Matrix joined_;  // [h; s]
  Matrix exit_;
  Matrix product_;
};

}  // namespace gorgon
