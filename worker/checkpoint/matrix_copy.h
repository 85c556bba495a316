#pragma once

#include "worker/checkpoint/stored_tensor.h"
#include "worker/checkpoint/weight_source.h"

namespace gorgon {

struct StoredPart {
  const StoredTensor* tensor = nullptr;
  std::vector<float> scales;  // FP8 only: one, or one for each of the tensor's rows.
};

// What fills one matrix. Shapes and types have been checked.
struct MatrixCopy {
  MatrixSpec spec;
  std::vector<StoredPart> parts;  // One for each of the spec's.
  Matrix target;
};

// Threads read ahead into a few buffers while the caller's thread uploads. Types change on the backend,
// but FP8 that stays FP8 keeps its bytes. Shows progress under `label`, and waits for the backend.
void copy_matrices(const std::vector<MatrixCopy>& copies, Backend& backend, const std::string& label);

}  // namespace gorgon
