#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tools/train/conversations/conversation.h"

namespace gorgon {

struct TrainingData {
  std::vector<Conversation> held_out;
  std::vector<Conversation> training;

  int64_t training_rows() const;
  uint64_t hash() const;
};

// Shuffles the conversations, and holds a twentieth out: at least one, and no more than are needed
// to measure heads. Throws InputError if there are fewer than two.
TrainingData split_conversations(std::vector<Conversation> conversations, uint64_t seed);

// The `count` tokens that the replies use most, in the order of their ids.
std::vector<TokenId> commonest_tokens(std::span<const Conversation> conversations, int vocab_size, int count);

constexpr uint64_t mix_hash(uint64_t hash, uint64_t value) { return (hash ^ value) * 0x100000001B3ULL + 1; }

}  // namespace gorgon
