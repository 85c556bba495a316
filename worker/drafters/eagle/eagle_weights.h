#pragma once

#include <filesystem>
#include <vector>

#include "worker/model/model.h"

// Everything here throws InputError, naming the file and the cause.
namespace gorgon {

struct EagleWeights {
  static constexpr int kTaps = 3;

  ModelConfig config;  // Of its one layer, which need not be shaped like the model's.
  Shard shard;
  std::vector<int> tapped_layers;
  int window = 0;                   // Of its attention. 0: none.
  bool norms_residual = false;      // The residual starts from the normed feature.
  bool norms_output = false;        // Deeper passes read the normed output.
  const float* tap_norm = nullptr;  // Optional, before fc: over runs of `tap_norm_width` columns.
  int tap_norm_width = 0;
  Range feature_columns;  // This rank's; may be empty.
  Matrix fc;              // [feature columns, kTaps * the model's hidden]; never FP8.
  Matrix embedding;
  const float* hidden_norm = nullptr;
  LayerWeights layer;  // Its qkv takes the normed embedding and then the normed feature.
  const float* final_norm = nullptr;
  Matrix lm_head;  // [this rank's draft vocabulary, hidden]
  int draft_vocab_size = 0;
  const TokenId* token_map = nullptr;  // [draft_vocab_size]: real ids, if they are not the same.
};

// Whether the config in this folder, or beside this file, is an EAGLE-3 drafter's.
bool describes_eagle3(const std::filesystem::path& heads);

EagleWeights load_eagle_weights(const std::filesystem::path& heads, const Model& model, Arena& arena);

// For benchmarks and plans: shaped like `heads` or, if that is empty, like a layer of the model.
EagleWeights random_eagle_weights(const std::filesystem::path& heads, const Model& model, Arena& arena);

}  // namespace gorgon
