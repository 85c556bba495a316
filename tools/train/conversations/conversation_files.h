#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/request/request.h"
#include "tools/train/conversations/conversation.h"

// JSONL files around training. Errors are InputErrors that name the file and the line.
namespace gorgon {

// {"index": 0, "prompt_token_ids": [...], "token_ids": [...]} and a newline.
std::string conversation_line(const Conversation& conversation);

// In the order of their indices. `source` names the text.
std::vector<Conversation> parse_conversations(std::string_view lines, const std::string& source,
                                              int vocab_size);

struct UserPrompt {
  Prompt prompt;
  bool raw = false;  // Text that is not to be put into a user's turn.
  std::optional<std::string> reply;
  bool reply_ended = false;  // By the model's choice, not by a limit.
};

// Reads the rows that read_prompt_row() knows, or those with `key`. If `batch_output` is given, it keeps the
// requests that succeeded there, with their replies.
std::vector<UserPrompt> read_user_prompts(const std::filesystem::path& file, const std::string& key,
                                          const std::filesystem::path& batch_output);

}  // namespace gorgon
