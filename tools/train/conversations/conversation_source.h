#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "launch/rank.h"
#include "tools/train/conversations/conversation_maker.h"

namespace gorgon {

// Where train-heads and tune-tree get the model's replies from.
struct ConversationSource {
  std::filesystem::path prompts;
  std::string prompt_key;  // Empty: the usual ones.
  std::filesystem::path replies;
  std::filesystem::path data;  // Empty: keep no file.
  std::optional<int64_t> count;
  int64_t own_count = 0;  // The default count without a prompt file.
  ConversationOptions options;

  // Reads `data`, or makes the conversations with an engine that is gone on return. All ranks get the
  // same ones, cut to the context length; or nothing, if a signal stopped the work.
  std::optional<std::vector<Conversation>> obtain(const Rank& rank) const;
};

}  // namespace gorgon
