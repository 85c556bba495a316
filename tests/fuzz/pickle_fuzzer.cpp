#include "tests/fuzz/tensor_reader.h"
#include "worker/checkpoint/pickle.h"
#include "worker/checkpoint/pytorch_file.h"

// An input is tried as an archive and as a bare pickle, whose length can change without breaking offsets.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string bytes(data, data + size);
  if (bytes.starts_with("PK")) {
    gorgon::fuzz_tensor_reader(gorgon::read_pytorch_file, data, size);
    return 0;
  }
  try {
    gorgon::read_tensor_pickle(bytes, "input");
  } catch (const gorgon::InputError&) {
    return 0;
  }
  return 0;
}
