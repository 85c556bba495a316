#include "worker/checkpoint/medusa_layout.h"

#include <fmt/core.h>

namespace gorgon {

std::string MedusaNames::block(int head, int block, const std::string& leaf) const {
  return vllm ? fmt::format("{}blocks.{}.layers.{}.{}", prefix, head, block, leaf)
              : fmt::format("{}{}.{}.linear.{}", prefix, head, block, leaf);
}

std::string MedusaNames::projection(int head, int blocks) const {
  if (!shared_projection.empty()) return shared_projection;
  return vllm ? fmt::format("{}lm_heads.{}.weight", prefix, head)
              : fmt::format("{}{}.{}.weight", prefix, head, blocks);
}

}  // namespace gorgon
