#include "worker/drafters/token_map.h"

#include <fmt/core.h>

namespace gorgon {

std::vector<TokenId> read_real_ids(const StoredTensor& map, int64_t draft_vocab_size, int vocab_size) {
  map.require_shape({draft_vocab_size}, "truncated_vocab_size implies");
  std::vector<TokenId> tokens;
  for (const int64_t token : map.read_integers()) {
    if (token < 0 || token >= vocab_size)
      map.refuse(fmt::format("holds id {}, but the model has {} tokens", token, vocab_size));
    tokens.push_back(static_cast<TokenId>(token));
  }
  return tokens;
}

}  // namespace gorgon
