#pragma once

#include <string>

namespace gorgon {

// How a checkpoint names its Medusa tensors.
struct MedusaNames {
  std::string prefix;
  bool vllm = false;
  std::string shared_projection;  // If the heads bring one projection for all of them.

  std::string block(int head, int block, const std::string& leaf) const;
  std::string projection(int head, int blocks) const;
};

}  // namespace gorgon
