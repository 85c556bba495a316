#pragma once

#include "tools/train/learner.h"

namespace gorgon {

// Cross-entropy of every head's logits, and its way back through the frozen output matrix.
class DraftLoss {
 public:
  // `projection` is this rank's share of that matrix. See CrossEntropyGradient for `focus`.
  DraftLoss(Learner& learner, const Matrix& projection, float focus, Arena& arena, Collectives& collectives);

  // Queues one step of training on the batch that the learner's pass has loaded. `step` counts from 1.
  void descend(int64_t step, float rate);

  // The last step's cross-entropy for each head, summed over its targets. In backend memory.
  const float* sums() const { return sums_; }

 private:
  Learner* learner_;
  HeadPass* pass_;
  float focus_;
  Backend* backend_;
  Collectives* collectives_;
  Matrix row_weights_;  // [heads + 1, rows]
  Matrix losses_;       // [heads, rows]
  float* sums_;
  Matrix projection_transposed_;  // Backend::linear sums along rows of both inputs.
  Matrix logit_gradient_;
  Matrix state_gradient_;
};

}  // namespace gorgon
