#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "coordinator/request/request.h"
#include "core/step.h"

namespace gorgon {

// Chances that fall off as those of trained heads do: 63 drafts are worth about 1.3 tokens.
inline std::vector<float> falling_chances(int rows) {
  std::vector<float> chances{1};
  for (int node = 1; node < rows; ++node) chances.push_back(0.4F / std::pow(static_cast<float>(node), 1.2F));
  return chances;
}

inline StepLimits roomy_limits(int tree_rows = 1) {
  return {.vocab_size = 256,
          .max_seq_len = 512,
          .slot_count = 8,
          .page_count = 512,
          .max_rows = 256,
          .max_sampled_rows = 256,
          .node_chances = falling_chances(tree_rows)};
}

// A greedy request whose prompt counts up from `first`.
inline Request counting_request(int prompt_length, int max_tokens, TokenId first = 0) {
  std::vector<TokenId> prompt(prompt_length);
  std::iota(prompt.begin(), prompt.end(), first);
  Request request;
  request.prompt = prompt;
  request.sampling.temperature = 0;
  request.sampling.max_tokens = max_tokens;
  return request;
}

}  // namespace gorgon
