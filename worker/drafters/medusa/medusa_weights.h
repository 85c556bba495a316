#pragma once

#include <filesystem>
#include <vector>

#include "worker/drafters/medusa/medusa_shape.h"
#include "worker/model/weights.h"

namespace gorgon {

// x += SiLU(weight * x + bias), for every head at once. May be FP8.
struct MedusaBlock {
  Matrix weight;                // [heads * this rank's ChannelShares, hidden]
  const float* bias = nullptr;  // [heads * hidden]; zeros if the checkpoint has none.
};

struct MedusaWeights {
  int heads = 0;
  std::vector<MedusaBlock> blocks;
  // [this rank's draft vocabulary, hidden]: one that all heads share, or one for each. May be FP8.
  std::vector<Matrix> projections;
  int draft_vocab_size = 0;            // Split over the ranks like the model's vocabulary.
  const TokenId* token_map = nullptr;  // [draft_vocab_size]: real ids, if the vocabulary is truncated.
  bool shares_lm_head = false;
  int block_ranks = 1;  // How many share the blocks. 1: each rank has them whole.
};

// What a rank takes of the heads, and in which types.
struct MedusaTarget {
  const ModelConfig& config;
  const Shard& shard;
  Precision precision;
  Matrix lm_head;
  bool whole_blocks = false;
};

// Whether a model's own checkpoint holds Medusa heads.
bool has_medusa_heads(const std::filesystem::path& model);

// `heads` is a folder of heads in any known layout, or a model that holds them. Keeps the first
// `head_count` heads; 0 keeps all, up to kMaxDraftDepth. Throws InputError.
MedusaWeights load_medusa_weights(const std::filesystem::path& heads, int head_count,
                                  const MedusaTarget& target, Arena& arena);

// For benchmarks, and for counting memory.
MedusaWeights random_medusa_weights(const MedusaShape& shape, const MedusaTarget& target, Arena& arena);

// The shape that load_medusa_weights() would give, from the files' headers or, failing those, from the
// config. It has no heads if neither tells of any.
MedusaShape read_medusa_shape(const std::filesystem::path& heads, int head_count, const ModelConfig& config);

}  // namespace gorgon
