#pragma once

#include "worker/checkpoint/stored_tensor.h"

namespace gorgon {

enum class CheckpointOf : uint8_t { Model, Heads };

// The file in a folder that holds or lists its tensors, or an empty path. A file stands for itself, but a
// config.json for its folder.
std::filesystem::path find_checkpoint(const std::filesystem::path& place, CheckpointOf contents);

// The tensors of a safetensors or PyTorch checkpoint, in one file or in shards. Only headers are read.
// Throws InputError, naming the file and the cause.
class Checkpoint {
 public:
  Checkpoint(const std::filesystem::path& place, CheckpointOf contents);

  const std::filesystem::path& file() const { return file_; }
  const TensorTable& tensors() const { return tensors_; }
  const StoredTensor* find(const std::string& name) const;
  const StoredTensor& at(const std::string& name) const;

  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  std::filesystem::path file_;
  TensorTable tensors_;
};

}  // namespace gorgon
