#pragma once

#include <vector>

#include "worker/model/model.h"

namespace gorgon {

// The tokens that heads in training can draft, and their rows of the model's frozen output matrix.
struct DraftVocabulary {
  // Every rank constructs it together. No `tokens` stand for the model's whole vocabulary.
  DraftVocabulary(std::vector<TokenId> tokens, const Model& model, Arena& arena, Collectives& collectives);

  bool is_truncated() const { return !real_ids.empty(); }

  std::vector<TokenId> real_ids;
  int size = 0;
  Matrix projection;  // This rank's share.
  // These two serve a truncated vocabulary.
  Matrix whole_projection;
  const TokenId* token_map = nullptr;  // `real_ids`, in backend memory.
};

}  // namespace gorgon
