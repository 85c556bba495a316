#include "tools/train/conversations/conversation_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <span>

#include "tools/eval/data.h"

namespace gorgon {
namespace {

constexpr int kAnyToken = std::numeric_limits<TokenId>::max();
constexpr const char* kPromptKeys = "prompt, messages, turns, prompt_token_ids or body";
constexpr const char* kBatchKeys = "custom_id and response";

[[noreturn]] void refuse_line(const std::string& source, int line, const char* keys) {
  throw InputError(fmt::format("{}, line {}: expected the keys {}", source, line, keys));
}

void append_tokens(const JsonField& list, int vocab_size, std::vector<TokenId>& tokens) {
  for (const JsonField& token : list.items())
    tokens.push_back(static_cast<TokenId>(token.integer(0, vocab_size - 1)));
}

// OpenAI's content is text, or a list of parts.
std::string text_of(const JsonField& content) {
  if (!content.is_list()) return content.text();
  std::vector<std::string> parts;
  for (const JsonField& part : content.items()) parts.push_back(part["text"].text());
  return fmt::format("{}", fmt::join(parts, "\n"));
}

// Of several prompts or turns, the first. A list of numbers is one prompt.
JsonField first_prompt(const JsonField& prompt) {
  if (!prompt.is_list()) return prompt;
  const std::vector<JsonField> items = prompt.items();
  return !items.empty() && (items[0].is_text() || items[0].is_list()) ? items[0] : prompt;
}

// Empty for a line that the batch itself refused for its form.
std::string custom_id_of(const eval::Row& row) {
  try {
    return row.fields["custom_id"].text();
  } catch (const InputError&) {
    return {};
  }
}

UserPrompt read_prompt(const eval::Row& row, const std::filesystem::path& file) {
  const JsonField body = row.fields["body"].otherwise(row.fields);
  UserPrompt read;
  read.raw = static_cast<bool>(row.fields["body"]);
  if (body["messages"]) {
    Chat chat;
    for (const JsonField& message : body["messages"].items()) {
      const std::string role = message["role"].text();
      chat.push_back({role == "developer" ? "system" : role, text_of(message["content"])});
    }
    // The heads must learn what this model would answer.
    while (!chat.empty() && chat.back().role == "assistant") chat.pop_back();
    read.prompt = std::move(chat);
  } else if (const JsonField prompt = first_prompt(body["prompt_token_ids"].otherwise(body["prompt"]));
             prompt.is_list()) {
    append_tokens(prompt, kAnyToken, read.prompt.emplace<std::vector<TokenId>>());
  } else if (body["prompt"]) {
    read.prompt = first_prompt(body["prompt"]).text();
  } else if (const auto turns = body["turns"].items(); !turns.empty()) {
    read.prompt = turns[0].text();
  } else {
    refuse_line(file, row.line, kPromptKeys);
  }
  return read;
}

// Each successful request's first choice.
std::map<std::string, JsonField> read_batch_output(const std::filesystem::path& file) {
  std::map<std::string, JsonField> choices;
  for (const auto& [line, row] : eval::read_rows(file, kBatchKeys)) {
    if (row["error"]) continue;
    if (!row["custom_id"] || !row["response"]) refuse_line(file, line, kBatchKeys);
    const auto found = row["response"]["body"]["choices"].items();
    if (!found.empty()) choices[row["custom_id"].text()] = found[0];
  }
  if (choices.empty())
    throw InputError(fmt::format("{}: no line has a response with choices", file.string()));
  return choices;
}

}  // namespace

std::string conversation_line(const Conversation& conversation) {
  const std::span tokens(conversation.tokens);
  return fmt::format(R"({{"index":{},"prompt_token_ids":[{}],"token_ids":[{}]}})", conversation.index,
                     fmt::join(tokens.first(conversation.prompt_length), ","),
                     fmt::join(tokens.subspan(conversation.prompt_length), ",")) +
         '\n';
}

std::vector<Conversation> parse_conversations(std::string_view lines, const std::string& source,
                                              int vocab_size) {
  std::vector<Conversation> conversations;
  // Line by line, since a large file's JSON would take many times its size in memory.
  for (int number = 1; !lines.empty(); ++number) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(lines.size(), line.size() + 1));
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const JsonField row = JsonField::parse(line, fmt::format("{}, line {}", source, number));
    if (!row["prompt_token_ids"] || !row["token_ids"])
      refuse_line(source, number, "prompt_token_ids and token_ids");
    Conversation read;
    read.index = row["index"] ? row["index"].integer(0, INT64_MAX) : std::ssize(conversations);
    append_tokens(row["prompt_token_ids"], vocab_size, read.tokens);
    read.prompt_length = read.length();
    if (read.prompt_length == 0) row["prompt_token_ids"].refuse("is empty");
    append_tokens(row["token_ids"], vocab_size, read.tokens);
    conversations.push_back(std::move(read));
  }
  std::ranges::stable_sort(conversations, {}, &Conversation::index);
  return conversations;
}

std::vector<UserPrompt> read_user_prompts(const std::filesystem::path& file,
                                          const std::filesystem::path& batch_output) {
  const bool is_answered = !batch_output.empty();
  auto choices = is_answered ? read_batch_output(batch_output) : std::map<std::string, JsonField>();
  std::vector<UserPrompt> prompts;
  // A batch goes on past bad lines and repeated ids, which therefore have no reply.
  for (const eval::Row& row :
       eval::read_rows(file, kPromptKeys, is_answered ? eval::BadLines::Skip : eval::BadLines::Refuse)) {
    if (!is_answered) {
      prompts.push_back(read_prompt(row, file));
    } else if (const auto found = choices.extract(custom_id_of(row))) {
      const JsonField& choice = found.mapped();
      UserPrompt& answered = prompts.emplace_back(read_prompt(row, file));
      answered.reply = choice["message"]["content"].otherwise(choice["text"]).text_or("");
      answered.reply_ended = choice["finish_reason"].text_or("") == "stop";
    }
  }
  if (prompts.empty())
    throw InputError(fmt::format("no custom_id of {} is in {}", batch_output.string(), file.string()));
  return prompts;
}

}  // namespace gorgon
