#pragma once

#include "worker/checkpoint/stored_tensor.h"

namespace gorgon {

// A view of one of a PyTorch archive's storages. Its numbers are as the file gives them, but not negative.
struct TensorRecord {
  std::string storage;
  const ElementType* type = nullptr;
  int64_t first_element = 0;
  Shape shape;
  Shape strides;
};

// Reads a pickled dictionary of tensors as data: nothing is imported or called, and a pickle that names
// anything but PyTorch's tensor records is refused. Throws InputError, naming `source_name`.
std::map<std::string, TensorRecord> read_tensor_pickle(std::string_view pickle,
                                                       const std::string& source_name);

}  // namespace gorgon
