#include "tests/fuzz/tensor_reader.h"
#include "worker/checkpoint/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gorgon::fuzz_tensor_reader(gorgon::read_safetensors, data, size);
  return 0;
}
