#pragma once

#include "tools/train/head_pass.h"
#include "worker/drafters/medusa/medusa_weights.h"

namespace gorgon {

// Medusa heads, one at a time. It keeps what the way back through the latest one needs.
class MedusaPass : public HeadPass {
 public:
  MedusaPass(const MedusaWeights& weights, int rows, DType activations, Backend& backend,
             Collectives& collectives);

  const Matrix& block_input(int block) const { return states_[block]; }
  const Matrix& block_product(int block) const { return products_[block]; }

 private:
  void predict(int head, const Matrix& logits) override;
  void multiply(const Matrix& in, const Matrix& weight, const Matrix& out);

  const MedusaWeights* weights_;
  std::vector<Matrix> states_;  // Before each block, and after the last.
  std::vector<Matrix> products_;
  Matrix quantized_;
};

}  // namespace gorgon
