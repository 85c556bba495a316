#pragma once

#include "kernels/backend.h"
#include "kernels/shared/adam_ops.h"

namespace gorgon {

// A matrix that several depths share. Their rows lie one below the other in its inputs and in its outputs'
// gradients, so that one product gives the gradient of all.
class TrainedLinear {
 public:
  // Room for update(), which all matrices share. Each is [the most features, rows of all depths].
  struct Transposes {
    Matrix inputs;
    Matrix gradients;
  };

  // It starts as zeros.
  TrainedLinear(const Matrix& inputs, const Matrix& output_gradients, Arena& arena);

  void randomize(uint64_t seed) const;
  void forward(Range rows, const Matrix& out) const;
  // The gradient for the last out.cols features of the input.
  void backward(Range rows, const Matrix& out) const;
  void update(const AdamRule& rule, const Transposes& room) const;
  // Lets forward() and backward() see the parameter as it is now.
  void refresh() const;

  const Parameter& parameter() const { return parameter_; }
  const Matrix& transposed() const { return transposed_; }

 private:
  Backend* backend_;
  Matrix inputs_;
  Matrix output_gradients_;
  Parameter parameter_;
  Matrix gradient_;
  Matrix weight_;  // In the activations' type, like the next.
  Matrix transposed_;
};

}  // namespace gorgon
