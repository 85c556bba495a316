#pragma once

#include <vector>

#include "worker/drafters/recurrent/gated_weights.h"

namespace gorgon {

// The weightless RMS norm of recurrent heads, over a residual of its own.
class PlainNorm {
 public:
  PlainNorm(int rows, int cols, Arena& arena)
      : backend_(&arena.backend()),
        ones_(arena.copy_of(std::vector<float>(cols, 1))),
        residual_(arena.matrix(rows, cols, DType::F32)) {}

  // residual = in, and out = norm(residual).
  void start(const Matrix& in, const Matrix& out) const { run(in, out, true); }
  // residual += in, and out = norm(residual).
  void add(const Matrix& in, const Matrix& out) const { run(in, out, false); }

  const Matrix& residual() const { return residual_; }

 private:
  void run(const Matrix& in, const Matrix& out, bool starts) const {
    backend_->add_norm({residual_.first(in.rows), in, ones_, GatedShape::kNormEpsilon, out, starts});
  }

  Backend* backend_;
  const float* ones_;
  Matrix residual_;
};

}  // namespace gorgon
