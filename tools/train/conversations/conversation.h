#pragma once

#include <cstdint>
#include <vector>

#include "core/ids.h"

namespace gorgon {

// A prompt and the model's reply to it: what Medusa heads are trained and tuned on.
struct Conversation {
  int64_t index = 0;  // Its place among the prompts.
  std::vector<TokenId> tokens;
  int prompt_length = 0;

  int length() const { return static_cast<int>(tokens.size()); }
  // The positions whose hidden state gives a token of the reply that is not its last: where heads draft.
  Range drafting_positions() const { return {prompt_length - 1, length() - 2}; }
};

}  // namespace gorgon
