#pragma once

#include <string>
#include <vector>

#include "core/model_config.h"

namespace gorgon {

class Checkpoint;

// How a checkpoint holds its Medusa heads. The defaults are the TGI V2 layout.
struct MedusaLayout {
  std::string prefix;
  bool vllm_names = false;
  int heads = 0;
  int blocks = 1;
  bool biased = true;
  bool fp8 = false;
  std::vector<std::string> projections;  // None, one that all heads share, or one for each.
  std::vector<TokenId> token_map;        // Empty, unless the vocabulary is truncated.
  bool whole_projections = false;        // They have rows even for the tokens that the map leaves out.

  std::string block_tensor(int head, int block, const std::string& leaf) const;
};

bool holds_medusa_heads(const Checkpoint& checkpoint);

// Counts heads and blocks from the tensors, since published configs miscount them. Keeps the first
// `head_count` heads; 0 keeps all that a tree can use. Throws InputError if they do not suit the model.
MedusaLayout detect_medusa_layout(const Checkpoint& checkpoint, int head_count, const ModelConfig& config);

}  // namespace gorgon
