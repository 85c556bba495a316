#pragma once

#include <vector>

#include "comm/collectives/collectives.h"
#include "kernels/shared/training_ops.h"
#include "worker/drafters/medusa/medusa_weights.h"

namespace gorgon {

struct HeadShape {
  int heads = 4;
  int blocks = 1;
  std::vector<TokenId> token_map;  // The draft vocabulary; empty for the model's whole one.
};

// Medusa heads in training, whole on every rank. They start as the identity, and share the model's
// output matrix, which stays frozen.
class TrainedHeads {
 public:
  struct Block {
    Parameter weight;  // [heads * hidden, hidden]
    Parameter bias;    // [1, heads * hidden]
  };

  // `lm_head` is this rank's share. Every rank constructs it together.
  TrainedHeads(HeadShape shape, const Matrix& lm_head, int vocab_size, DType activations, Backend& backend,
               Collectives& collectives);

  const HeadShape& shape() const { return shape_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  size_t memory_bytes() const { return arena_.total_bytes(); }
  int hidden_size() const { return blocks_[0].weight.value.cols; }
  // All ranks' rows of the output matrix for a truncated vocabulary; otherwise empty.
  const Matrix& truncated_projection() const { return truncated_projection_; }

  // The heads as a drafter would hold them, as of the last refresh().
  const MedusaWeights& weights() const { return weights_; }
  void refresh();

 private:
  HeadShape shape_;
  Arena arena_;
  std::vector<Block> blocks_;
  Matrix truncated_projection_;
  MedusaWeights weights_;
};

}  // namespace gorgon
