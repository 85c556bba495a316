#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "core/errors.h"
#include "worker/checkpoint/stored_tensor.h"

namespace gorgon {

// A reader may refuse a file, but every tensor that it lists must then be readable.
template <class Reader>
void fuzz_tensor_reader(Reader reader, const uint8_t* data, size_t size) {
  static const int descriptor = memfd_create("input", 0);
  if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, data, size, 0) != static_cast<ssize_t>(size))
    std::abort();
  TensorTable tensors;
  try {
    tensors = reader(std::make_shared<const TensorFile>("/proc/self/fd/" + std::to_string(descriptor)));
  } catch (const InputError&) {
    return;
  }
  for (const auto& [name, tensor] : tensors) {
    tensor.file->require(tensor.offset, tensor.bytes(), name);
    if (tensor.type->dtype) tensor.read_floats();
    if (tensor.type->name == "I64" || tensor.type->name == "I32") tensor.read_integers();
  }
}

}  // namespace gorgon
