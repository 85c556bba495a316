#pragma once

#include "tools/train/learner.h"
#include "tools/train/recurrent/recurrent_pass.h"

namespace gorgon {

// Recurrent heads start at random, but for their output layer: so the first logits are all 0.
class RecurrentLearner : public Learner {
 public:
  RecurrentLearner(const GatedShape& shape, int batch_rows, uint64_t seed, const DraftVocabulary& vocabulary,
                   const Model& model, Backend& backend, Collectives& collectives);

  HeadPass& pass() override { return pass_; }
  void take_gradient(int head, const Matrix& gradient, const AdamRule& rule) override;
  void finish_step(const AdamRule& rule) override;

  std::vector<NamedParameter> parameters() const override;
  void refresh() final;
  size_t memory_bytes() const override { return arena_.total_bytes() + pass_.memory_bytes(); }

  const char* file_name() const override { return "model.safetensors"; }
  std::vector<HostTensor> tensors(DType dtype) const override;
  void describe(Report& config) const override;

 private:
  GatedShape shape_;
  const DraftVocabulary* vocabulary_;
  Arena arena_;
  RecurrentPass pass_;
  TrainedLinear::Transposes room_;
  float output_pace_;  // The size of the model's hidden states, which the output layer must reach.
};

}  // namespace gorgon
