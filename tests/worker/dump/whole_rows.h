#pragma once

#include <cstring>

#include "launch/rank.h"
#include "worker/checkpoint/safetensors.h"

namespace gorgon {

// Returns the width of all ranks' shares together.
inline int64_t append_whole_rows(const Rank& rank, const Matrix& share, HostTensor& tensor) {
  const std::vector<float> mine = read_matrix(rank.backend(), share);
  std::string bytes(mine.size() * sizeof(float), '\0');
  std::memcpy(bytes.data(), mine.data(), bytes.size());
  const size_t before = tensor.values.size();
  const std::vector<std::string> shares = rank.world().all_gather(bytes);
  for (int row = 0; row < share.rows; ++row) {
    for (const std::string& part : shares) {
      const size_t row_bytes = part.size() / share.rows;
      const size_t end = tensor.values.size();
      tensor.values.resize(end + row_bytes / sizeof(float));
      std::memcpy(&tensor.values[end], &part[row * row_bytes], row_bytes);
    }
  }
  return static_cast<int64_t>(tensor.values.size() - before) / share.rows;
}

}  // namespace gorgon
