#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

namespace gorgon::cuda {

// Backend::linear (GEMM) through cuBLASLt, for many rows and for cards before Hopper.
class CublasProduct {
 public:
  explicit CublasProduct(Backend& backend);
  ~CublasProduct();

  // False, with nothing queued, if cuBLASLt has no kernel for these matrices.
  bool run(const Queue& queue, const Matrix& in, const Matrix& weight, const Matrix& out);

  // Finds and loads the kernels that this weight needs for every row count in `rows`. It may write `out`.
  void rehearse(const Queue& queue, Range rows, const Matrix& in, const Matrix& weight, const Matrix& out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon::cuda
