#include "tools/train/training_data.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/errors.h"

namespace gorgon {

int64_t TrainingData::training_rows() const {
  int64_t rows = 0;
  for (const Conversation& conversation : training) rows += conversation.drafting_positions().size();
  return rows;
}

uint64_t TrainingData::hash() const {
  uint64_t hash = 0;
  for (const Conversation& conversation : training) {
    hash = std::accumulate(conversation.tokens.begin(), conversation.tokens.end(),
                           mix_hash(hash, conversation.prompt_length), mix_hash);
  }
  return hash;
}

TrainingData split_conversations(std::vector<Conversation> conversations, uint64_t seed) {
  constexpr int64_t kHeldOutShare = 20;
  constexpr int64_t kMostHeldOut = 512;
  if (conversations.size() < 2) {
    throw InputError(fmt::format("training needs at least 2 replies of 2 or more tokens, but there are {}",
                                 conversations.size()));
  }
  std::ranges::shuffle(conversations, std::mt19937_64(seed));
  const auto split =
      conversations.begin() + std::clamp<int64_t>(std::ssize(conversations) / kHeldOutShare, 1, kMostHeldOut);
  return {{std::move_iterator(conversations.begin()), std::move_iterator(split)},
          {std::move_iterator(split), std::move_iterator(conversations.end())}};
}

std::vector<TokenId> commonest_tokens(std::span<const Conversation> conversations, int vocab_size,
                                      int count) {
  std::vector<int64_t> uses(vocab_size);
  for (const Conversation& conversation : conversations) {
    for (const TokenId token : std::span(conversation.tokens).subspan(conversation.prompt_length))
      ++uses[token];
  }
  // Among unused tokens, low ids are the common ones: BPE learns them first.
  std::vector<TokenId> tokens(vocab_size);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::stable_sort(tokens, std::greater(), [&](TokenId token) { return uses[token]; });
  tokens.resize(count);
  std::ranges::sort(tokens);
  return tokens;
}

}  // namespace gorgon
