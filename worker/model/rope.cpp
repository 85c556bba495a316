#include "worker/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace gorgon {
namespace {

// Slow pairs are slowed by the whole factor, fast ones not at all, and those between gradually.
float stretched(float frequency, const Llama3RopeScaling& scaling) {
  const float turns =
      static_cast<float>(scaling.original_max_positions) * frequency / (2 * std::numbers::pi_v<float>);
  const float kept = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0F, 1.0F);
  return (1 - kept) * frequency / scaling.factor + kept * frequency;
}

}  // namespace

std::vector<Rotation> rotation_table(const ModelConfig& config, int positions) {
  std::vector<float> frequencies;
  for (int dim = 0; dim < config.head_dim; dim += 2) {
    const float plain =
        1 / std::pow(config.rope_theta, static_cast<float>(dim) / static_cast<float>(config.head_dim));
    frequencies.push_back(config.rope_scaling ? stretched(plain, *config.rope_scaling) : plain);
  }
  std::vector<Rotation> table;
  table.reserve(positions * frequencies.size());
  for (int position = 0; position < positions; ++position) {
    for (const float frequency : frequencies) {
      const float angle = static_cast<float>(position) * frequency;
      table.push_back({std::cos(angle), std::sin(angle)});
    }
  }
  return table;
}

}  // namespace gorgon
