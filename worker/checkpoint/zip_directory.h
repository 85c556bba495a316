#pragma once

#include <map>

#include "worker/checkpoint/tensor_file.h"

namespace gorgon {

struct ByteRange {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

// Finds where the members of an uncompressed ZIP or ZIP64 archive lie. ZIP libraries keep that to
// themselves, and a rank needs it to read its own rows alone. Throws InputError.
std::map<std::string, ByteRange> read_zip_directory(const TensorFile& file);

}  // namespace gorgon
