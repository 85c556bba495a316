#pragma once

#include <span>
#include <vector>

#include "core/sampling_params.h"

// The sampling options as docs/sampling.md words them, one token at a time. It shares no code with the
// kernels.
namespace gorgon::naive {

struct Distribution {
  std::vector<double> probabilities;
  bool is_borderline = false;  // Rounding could move a token across a filter's edge.
};

std::vector<double> softmax(std::span<const double> logits);

// Of the token after `history`. Bad words are taken as bytes. All zeros if every token is banned.
Distribution next_token_distribution(const SamplingParams& params, std::span<const TokenId> history,
                                     size_t prompt_length, std::span<const float> raw_logits);

// Each token's log-probability plus its Gumbel noise. The highest is the one drawn.
std::vector<double> noisy_scores(std::span<const double> probabilities, uint64_t seed, int choice,
                                 size_t position);

}  // namespace gorgon::naive
