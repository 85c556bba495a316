#include "tools/train/medusa/medusa_pass.h"

#include "kernels/shared/ops.h"

namespace gorgon {

MedusaPass::MedusaPass(const MedusaWeights& weights, int rows, DType activations, Backend& backend,
                       Collectives& collectives)
    : HeadPass({weights.heads, rows, weights.projections[0].cols, activations, weights.draft_vocab_size,
                weights.token_map},
               backend, collectives),
      weights_(&weights),
      states_{hidden()},
      quantized_(arena().matrix(rows, hidden().cols, DType::FP8)) {
  while (products_.size() < weights.blocks.size()) {
    states_.push_back(arena().matrix(rows, hidden().cols, activations));
    products_.push_back(arena().matrix(rows, hidden().cols, activations));
  }
}

void MedusaPass::predict(int head, const Matrix& logits) {
  const Range own{head * hidden().cols, (head + 1) * hidden().cols};
  for (size_t index = 0; index < products_.size(); ++index) {
    const MedusaBlock& block = weights_->blocks[index];
    multiply(states_[index], block.weight.slice(own), products_[index]);
    backend().run(
        {MedusaResidual{states_[index], products_[index], block.bias + own.begin, states_[index + 1]}});
  }
  const auto& projections = weights_->projections;
  multiply(states_.back(), projections[projections.size() == 1 ? 0 : head], logits);
}

void MedusaPass::multiply(const Matrix& in, const Matrix& weight, const Matrix& out) {
  const bool quantize = weight.dtype == DType::FP8;
  if (quantize) backend().convert(in, quantized_, nullptr);
  backend().linear(quantize ? quantized_ : in, weight, out);
}

}  // namespace gorgon
