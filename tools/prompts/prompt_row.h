#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/request/request.h"
#include "tools/prompts/rows.h"

// The prompt in a row of a data set, for every command that reads prompts.
namespace gorgon {

inline constexpr const char* kPromptKeys =
    "prompt, messages, turns (MT-Bench), conversations (ShareGPT), instruction (Alpaca), prompt_token_ids or "
    "body (a batch input)";
inline constexpr const char* kPromptKeyAdvice = "--prompt-key names another key that holds the prompt";

struct PromptRow {
  // A chat lacks the assistant's messages at its end, since this model is to write those.
  Prompt prompt;
  bool raw = false;  // Text that is not meant for a user's turn: that of a batch's completion.
  std::vector<std::string> later_turns = {};
  std::optional<std::string> answer = {};  // The data set's own.

  // Data sets have some chats with no message, or with the assistant's alone.
  bool asks_nothing() const;
};

// `fields` is the row, parsed. An empty `key` stands for kPromptKeys. Nothing if the row lacks the key.
// Throws InputError for a value that is no prompt.
std::optional<PromptRow> read_prompt_row(const std::filesystem::path& file, const Row& row,
                                         const JsonField& fields, std::string key);

// Warns of the rows that ask nothing, and throws InputError if no others are left.
void note_empty_chats(const std::filesystem::path& file, size_t empty, size_t others);

}  // namespace gorgon
