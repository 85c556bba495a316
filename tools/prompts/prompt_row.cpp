#include "tools/prompts/prompt_row.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "coordinator/api/openai/messages.h"
#include "coordinator/request/request_json.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

// In the order in which they count, where a row has several.
constexpr std::array kKeys{"messages",      "prompt_token_ids", "prompt",     "turns",
                           "conversations", "conversation",     "instruction"};

bool is_object(const JsonField& field) try {
  field.keys();
  return true;
} catch (const InputError&) {
  return false;
}

std::string role_of(const std::string& speaker) {
  if (speaker == "human") return "user";
  constexpr std::array kModels{"gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"};
  if (std::ranges::count(kModels, speaker) > 0) return "assistant";
  return speaker == "observation" ? "tool" : speaker;
}

// ShareGPT and Alpaca rows keep the system message beside the others.
Chat opening_of(const JsonField& fields) {
  const JsonField system = fields["system"];
  return system.is_text() && !system.text().empty() ? Chat{{"system", system.text()}} : Chat();
}

Chat read_sharegpt(const JsonField& fields, const std::vector<JsonField>& messages) {
  Chat chat = messages[0]["from"].text() == "system" ? Chat() : opening_of(fields);
  for (const JsonField& message : messages)
    chat.push_back({role_of(message["from"].text()), message["value"].text()});
  return chat;
}

// By the reader of `serve` and `batch`, so that tool calls and parts mean the same here.
Chat read_messages(const std::filesystem::path& file, const Row& row, bool in_body,
                   const std::string& key) try {
  const nlohmann::json fields = parse_request_json(row.text, "the row");
  return openai::read_chat((in_body ? fields["body"] : fields)[key]);
} catch (const RequestError& error) {
  throw InputError(fmt::format("{}, {}: {}", file.string(), row.place(), error.what()));
}

PromptRow from_chat(Chat chat) {
  PromptRow read;
  for (; !chat.empty() && chat.back().role == "assistant"; chat.pop_back()) read.answer = chat.back().content;
  read.prompt = std::move(chat);
  return read;
}

// Dolly calls the input `context`, and LLaMA-Factory adds earlier turns as pairs.
PromptRow read_alpaca(const JsonField& fields) {
  std::string text = fields["instruction"].text();
  const std::string input = fields["input"].otherwise(fields["context"]).text_or("");
  text += text.empty() || input.empty() ? input : "\n\n" + input;
  Chat chat = opening_of(fields);
  for (const JsonField& exchange : fields["history"].items()) {
    const std::vector<JsonField> pair = exchange.items();
    if (pair.size() != 2) exchange.refuse("must be an instruction and its answer");
    chat.insert(chat.end(), {{"user", pair[0].text()}, {"assistant", pair[1].text()}});
  }
  chat.push_back({"user", text});
  PromptRow read{chat.size() > 1 ? Prompt(chat) : text};
  if (const JsonField answer = fields["output"].otherwise(fields["response"]); answer.is_text())
    read.answer = answer.text();
  return read;
}

std::vector<TokenId> read_tokens(const JsonField& list) {
  std::vector<TokenId> tokens;
  for (const JsonField& token : list.items())
    tokens.push_back(static_cast<TokenId>(token.integer(0, std::numeric_limits<TokenId>::max())));
  return tokens;
}

}  // namespace

bool PromptRow::asks_nothing() const {
  const auto* chat = std::get_if<Chat>(&prompt);
  return chat != nullptr && chat->empty();
}

std::optional<PromptRow> read_prompt_row(const std::filesystem::path& file, const Row& row,
                                         const JsonField& fields, std::string key) {
  const bool in_body = fields["body"] && is_object(fields["body"]) && (key.empty() || !fields[key]);
  const JsonField holder = in_body ? fields["body"] : fields;
  if (key.empty()) {
    const auto* found = std::ranges::find_if(kKeys, [&](const char* name) { return !!holder[name]; });
    if (found == kKeys.end()) return std::nullopt;
    if (*found == kKeys.back()) return read_alpaca(holder);
    key = *found;
  }
  const JsonField value = holder[key];
  if (!value) return std::nullopt;
  if (!value.is_list()) return PromptRow{value.text(), in_body};

  const std::vector<JsonField> items = value.items();
  if (items.empty() && (key == "messages" || key.starts_with("conversation"))) return from_chat({});
  if (items.empty()) value.refuse("is empty");
  if (is_object(items[0])) {
    return from_chat(items[0]["from"] ? read_sharegpt(holder, items)
                                      : read_messages(file, row, in_body, key));
  }
  if (!items[0].is_text()) return PromptRow{read_tokens(items[0].is_list() ? items[0] : value)};
  PromptRow read{items[0].text(), in_body};
  // In a batch, a list holds prompts that have nothing to do with each other.
  for (size_t turn = 1; turn < items.size() && !in_body; ++turn)
    read.later_turns.push_back(items[turn].text());
  return read;
}

void note_empty_chats(const std::filesystem::path& file, size_t empty, size_t others) {
  if (empty == 0) return;
  if (others == 0) throw InputError(fmt::format("{}: no chat has a message to answer", file.string()));
  log::warn(fmt::format("{}: {} chats are left out, having no message to answer", file.string(), empty));
}

}  // namespace gorgon
