#pragma once

#include <string>
#include <vector>

#include "core/io/json_file.h"
#include "worker/model/model.h"

// Gorgon's own recurrent heads. With h the model's hidden state, e the embedding of a path's newest token,
// and RMS norms that have no weights:
//
//   x = hidden_proj norm(h) + token_proj norm(e) + state_proj s
//   x += down_proj (SiLU(gate_proj norm(x)) * up_proj norm(x)), for each block
//   s = norm(x), and the logits are the model's lm_head times output_proj s
//
// All depths share the weights, and s starts as the first `width` features of norm(h).
namespace gorgon {

struct GatedShape {
  static constexpr std::string_view kModelType = "gorgon_recurrent";
  static constexpr int kFormatVersion = 1;
  static constexpr int kWidthUnit = 8;
  static constexpr int kMaxBlocks = 16;
  static constexpr float kNormEpsilon = 1e-6F;

  int width = 0;
  int blocks = 2;
  int depth = 6;                 // As trained. Any other works too.
  int truncated_vocab_size = 0;  // 0: the model's whole vocabulary.

  // The cap keeps a level's weights few beside one rank's share of a large model.
  static GatedShape usual(const ModelConfig& model) {
    return {.width = std::min(model.hidden_size, 1024) / kWidthUnit * kWidthUnit};
  }

  int channels() const { return 2 * width; }
};

// Whole on every rank, apart from `lm_head`. None is FP8.
struct GatedWeights {
  static constexpr const char* kHiddenProj = "hidden_proj.weight";
  static constexpr const char* kTokenProj = "token_proj.weight";
  static constexpr const char* kStateProj = "state_proj.weight";
  static constexpr const char* kOutputProj = "output_proj.weight";
  static constexpr const char* kLmHead = "lm_head.weight";
  static constexpr const char* kTokenMap = "token_map";
  static std::string block_tensor(int block, std::string_view matrix);

  struct Block {
    Matrix gate_up;
    Matrix down;
  };

  GatedShape shape;
  Matrix hidden_proj;
  Matrix token_proj;
  Matrix state_proj;
  std::vector<Block> blocks;
  Matrix output_proj;  // [hidden, width], for the whole vocabulary.
  // For a truncated one: this rank's rows of the model's lm_head, times output_proj; and their real ids.
  Matrix lm_head;
  const TokenId* token_map = nullptr;
};

// These throw InputError.
GatedShape read_gated_shape(const JsonField& config, const ModelConfig& model);
GatedWeights gather_gated_weights(WeightSource& source, const GatedShape& shape, const Model& model);

}  // namespace gorgon
