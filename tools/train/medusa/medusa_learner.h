#pragma once

#include "tools/train/draft_vocabulary.h"
#include "tools/train/learner.h"
#include "tools/train/medusa/medusa_pass.h"

namespace gorgon {

// Medusa heads start as the identity. They are written in the TGI V2 layout, or in vLLM's if the vocabulary
// is truncated.
class MedusaLearner : public Learner {
 public:
  MedusaLearner(int heads, int blocks, int batch_rows, const DraftVocabulary& vocabulary, DType activations,
                Backend& backend, Collectives& collectives);

  HeadPass& pass() override { return pass_; }
  void take_gradient(int head, const Matrix& gradient, const AdamRule& rule) override;

  std::vector<NamedParameter> parameters() const override;
  void refresh() override;
  size_t memory_bytes() const override { return arena_.total_bytes() + pass_.memory_bytes(); }

  const char* file_name() const override { return "medusa_lm_head.safetensors"; }
  std::vector<HostTensor> tensors(DType dtype) const override;
  void describe(Report& config) const override;

 private:
  struct Block {
    Parameter weight;  // [heads * hidden, hidden]
    Parameter bias;    // [1, heads * hidden]
  };

  MedusaWeights allocate_heads(int heads, int blocks, DType activations);
  Range outputs_of(int head) const { return {head * hidden_size_, (head + 1) * hidden_size_}; }

  const DraftVocabulary* vocabulary_;
  int hidden_size_;
  Backend* backend_;
  Arena arena_;
  std::vector<Block> blocks_;
  MedusaWeights weights_;  // As a drafter would hold them, as of the last refresh().
  MedusaPass pass_;
  float* bias_gradient_;
  FeatureScale* feature_scales_;
  // Backend::linear sums along rows of both inputs, so the way back needs these transposes.
  Matrix weight_transposed_;
  Matrix input_transposed_;
  Matrix product_gradient_transposed_;
  Matrix through_weight_;
  Matrix product_gradient_;
  Matrix weight_gradient_;
};

}  // namespace gorgon
