#pragma once

#include <cstdint>
#include <span>

#include "tools/train/head_pass.h"
#include "tools/train/trained_heads.h"

namespace gorgon {

// One step of training: forward, backward and Adam. It only queues work, and never waits.
class Learner {
 public:
  // See CrossEntropyGradient for `focus`.
  Learner(TrainedHeads& heads, int batch_rows, float focus, Backend& backend, Collectives& collectives);

  // `step` counts from 1.
  void learn(const Matrix& states, std::span<const HeadPass::Example> batch, int64_t step, float rate);

  // The last step's cross-entropy for each head, summed over its targets. In backend memory.
  const float* loss_sums() const { return loss_sums_; }
  size_t memory_bytes() const { return arena_.total_bytes() + pass_.memory_bytes(); }
  HeadPass& pass() { return pass_; }

 private:
  void update_blocks(int head, int examples, AdamStep adam);

  TrainedHeads* heads_;
  float focus_;
  Backend* backend_;
  Collectives* collectives_;
  Arena arena_;
  HeadPass pass_;
  Matrix row_weights_;  // [heads + 1, rows]
  Matrix losses_;       // [heads, rows]
  float* loss_sums_;
  float* bias_gradient_;
  FeatureScale* feature_scales_;
  // Backend::linear sums along rows of both inputs, so the way back needs these transposes.
  Matrix projection_transposed_;
  Matrix weight_transposed_;
  Matrix input_transposed_;
  Matrix product_gradient_transposed_;
  Matrix logit_gradient_;
  Matrix state_gradient_;
  Matrix through_weight_;
  Matrix product_gradient_;
  Matrix weight_gradient_;
};

}  // namespace gorgon
