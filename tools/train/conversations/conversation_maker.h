#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <span>
#include <unordered_set>

#include "coordinator/engine.h"
#include "tools/train/conversations/conversation_files.h"

namespace gorgon {

struct ConversationOptions {
  int64_t count = 0;  // The most prompts to take or to invent.
  int reply_tokens = 256;
  float temperature = 0;
  double seconds = 0;  // 0: no limit.
  // Unlike `seconds`, it waits for the first few replies.
  std::optional<std::chrono::steady_clock::time_point> deadline;
  uint64_t seed = 0;
};

struct ConversationJob {
  ConversationOptions options;
  std::span<const UserPrompt> prompts;  // None: the model writes its own user turns.
  std::unordered_set<int64_t> done;     // Indices to skip.
  std::function<void(const Conversation&)> deliver;
  std::function<bool()> should_stop;
};

// Keeps the engine full until every prompt is answered or the time is up. Returns false if should_stop()
// ended it. Prompts that the engine refuses are counted in a warning. Throws InputError if that is all of
// them.
bool make_conversations(Engine& engine, const ConversationJob& job);

}  // namespace gorgon
