#pragma once

#include "worker/checkpoint/stored_tensor.h"

namespace gorgon {

// Reads the header, and checks that every tensor lies within the file. Throws InputError.
TensorTable read_safetensors(const std::shared_ptr<const TensorFile>& file);

struct HostTensor {
  std::string name;
  Shape shape;
  std::vector<float> values;           // Row by row.
  DType dtype = DType::BF16;           // To store them in.
  std::vector<int64_t> integers = {};  // Instead of `values`; stored as I64.
};

// Replaces the file in one step, so that a failure leaves the old one whole.
void write_safetensors(const std::filesystem::path& file, const std::vector<HostTensor>& tensors);

}  // namespace gorgon
