#pragma once

#include "worker/drafters/dflash/dflash_layout.h"
#include "worker/drafters/drafter.h"

namespace gorgon {

struct DFlashWeights {
  DFlashLayout layout;
  Shard shard;
  Range tap_columns;  // This rank's, of all taps side by side.
  Matrix fc;          // [hidden, tap columns]; never FP8, since its input is not normed.
  const float* hidden_norm = nullptr;
  Matrix embedding;
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  Matrix lm_head;                      // [this rank's draft vocabulary, hidden]
  Matrix markov_in;                    // [the model's vocabulary, Markov rank]
  Matrix markov_out;                   // [this rank's draft vocabulary, Markov rank]
  const TokenId* token_map = nullptr;  // [draft vocabulary]: real ids, if they are not the same.
};

// From --heads. Random ones are shaped like those or, without any, like the model. Throws InputError.
DFlashWeights load_dflash_weights(const DrafterSetup& setup);

}  // namespace gorgon
