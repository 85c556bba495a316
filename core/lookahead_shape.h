#pragma once

#include "core/ids.h"

namespace gorgon {

// TensorRT-LLM's W, N and G.
struct LookaheadShape {
  int window = 5;   // Columns of guessed tokens.
  int ngram = 5;    // The length of the n-grams that they yield.
  int guesses = 5;  // How many n-grams a step verifies.

  constexpr int levels() const { return ngram - 1; }
  constexpr int nodes() const { return (window + guesses) * levels(); }
  // The window's last cell is its deepest.
  constexpr bool fits(int most_nodes) const {
    return window >= 1 && ngram >= 2 && ngram <= kMaxStepTokens && guesses >= 1 && guesses < most_nodes &&
           window <= kMaxStepTokens + 2 - ngram && nodes() <= most_nodes;
  }

  friend constexpr bool operator==(LookaheadShape, LookaheadShape) = default;
};

}  // namespace gorgon
