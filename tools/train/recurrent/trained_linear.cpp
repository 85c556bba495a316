#include "tools/train/recurrent/trained_linear.h"

#include <cmath>

#include "kernels/shared/ops.h"
#include "tools/train/learner.h"

namespace gorgon {

TrainedLinear::TrainedLinear(const Matrix& inputs, const Matrix& output_gradients, Arena& arena)
    : backend_(&arena.backend()),
      inputs_(inputs),
      output_gradients_(output_gradients),
      parameter_(zero_parameter(output_gradients.cols, inputs.cols, arena)),
      gradient_(arena.matrix(output_gradients.cols, inputs.cols, DType::F32)),
      weight_(arena.matrix(output_gradients.cols, inputs.cols, inputs.dtype)),
      transposed_(arena.matrix(inputs.cols, output_gradients.cols, inputs.dtype)) {}

// Uniform within 1 / sqrt(inputs), as in PyTorch.
void TrainedLinear::randomize(uint64_t seed) const {
  fill_random(*backend_, parameter_.value, 1 / std::sqrt(3 * static_cast<float>(inputs_.cols)), seed);
}

void TrainedLinear::forward(Range rows, const Matrix& out) const {
  backend_->linear(inputs_.slice(rows), weight_, out);
}

void TrainedLinear::backward(Range rows, const Matrix& out) const {
  backend_->linear(output_gradients_.slice(rows), transposed_.slice({inputs_.cols - out.cols, inputs_.cols}),
                   out);
}

void TrainedLinear::update(const AdamRule& rule, const Transposes& room) const {
  const Matrix inputs = room.inputs.first(inputs_.cols);
  const Matrix gradients = room.gradients.first(output_gradients_.cols);
  backend_->run({Transpose{inputs_, inputs}});
  backend_->run({Transpose{output_gradients_, gradients}});
  backend_->linear(gradients, inputs, gradient_);
  backend_->run({AdamStep{rule, parameter_, gradient_}});
}

void TrainedLinear::refresh() const {
  backend_->convert(parameter_.value, weight_, nullptr);
  backend_->run({Transpose{weight_, transposed_}});
}

}  // namespace gorgon
