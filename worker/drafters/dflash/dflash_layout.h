#pragma once

#include <filesystem>
#include <vector>

#include "core/model_config.h"
#include "kernels/shared/draft_rows.h"

// What a DFlash drafter's config says, in any of its layouts. All throw InputError, naming the key.
namespace gorgon {

struct DFlashLayout {
  ModelConfig config;
  std::vector<int> tapped_layers;   // Their inputs.
  std::vector<BlockSight> sights;   // By layer.
  int block_rows = kMaxStepTokens;  // Cut to what a row's tail can hold.
  bool root_predicts = false;  // Row j predicts the token after its place. Otherwise, the one at its place.
  TokenId mask = 0;
  int draft_vocab_size = 0;
  int markov_rank = 0;  // Of DSpark's bias. 0: none.

  int first_predicting_row() const { return root_predicts ? 0 : 1; }
  int depth() const;
};

// Whether the config in this folder, or beside this file, is a DFlash or DSpark drafter's.
bool describes_dflash(const std::filesystem::path& heads);

DFlashLayout read_dflash_layout(const std::filesystem::path& heads, const ModelConfig& model);

// For benchmarks: up to five layers like the model's, as the published drafters have.
DFlashLayout usual_dflash_layout(const ModelConfig& model);

}  // namespace gorgon
