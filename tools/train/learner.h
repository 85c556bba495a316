#pragma once

#include <string>
#include <vector>

#include "core/io/report.h"
#include "kernels/shared/adam_ops.h"
#include "tools/train/head_pass.h"
#include "worker/checkpoint/safetensors.h"

namespace gorgon {

inline Parameter zero_parameter(int rows, int cols, Arena& arena) {
  const auto zeros = [&] { return arena.matrix(rows, cols, DType::F32); };
  return {zeros(), zeros(), zeros()};
}

inline HostTensor read_tensor(std::string name, const Matrix& matrix, DType dtype, Backend& backend) {
  return {std::move(name), {matrix.rows, matrix.cols}, read_matrix(backend, matrix), dtype};
}

template <class Integers>
HostTensor integer_tensor(std::string name, const Integers& integers) {
  return {std::move(name), {std::ssize(integers)}, {}, {}, {integers.begin(), integers.end()}};
}

// Heads of one design in training, whole on every rank. A step only queues work, and never waits.
class Learner {
 public:
  struct NamedParameter {
    std::string name;  // In the checkpoint.
    Parameter parameter;
  };

  virtual ~Learner() = default;

  virtual HeadPass& pass() = 0;
  // Follows pass().forward(head), with the loss's FP32 gradient for what the output matrix read. It may
  // overwrite that.
  virtual void take_gradient(int head, const Matrix& gradient, const AdamRule& rule) = 0;
  // Follows the last head.
  virtual void finish_step(const AdamRule& /*rule*/) {}

  // All that training changes.
  virtual std::vector<NamedParameter> parameters() const = 0;
  // Lets pass() see the parameters as they are now.
  virtual void refresh() = 0;
  virtual size_t memory_bytes() const = 0;

  // What a drafter loads: the file of its tensors, those, and its keys in config.json.
  virtual const char* file_name() const = 0;
  virtual std::vector<HostTensor> tensors(DType dtype) const = 0;
  virtual void describe(Report& config) const = 0;
};

}  // namespace gorgon
