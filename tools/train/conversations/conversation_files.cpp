#include "tools/train/conversations/conversation_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

#include "tools/prompts/prompt_row.h"

namespace gorgon {
namespace {

constexpr const char* kBatchKeys = "custom_id and response";

void append_tokens(const JsonField& list, int vocab_size, std::vector<TokenId>& tokens) {
  for (const JsonField& token : list.items())
    tokens.push_back(static_cast<TokenId>(token.integer(0, vocab_size - 1)));
}

// Quoted if it is a string. Empty for a line that the batch itself refused for its form.
std::string custom_id_of(const Row& row) try {
  const JsonField id = row.parse({})["custom_id"];
  return id.is_text() ? '"' + id.text() : std::to_string(id.integer(INT64_MIN, INT64_MAX));
} catch (const InputError&) {
  return {};
}

// Each successful request's first choice.
std::map<std::string, JsonField> read_batch_output(const std::filesystem::path& file) {
  std::map<std::string, JsonField> choices;
  for (const Row& row : read_rows(file, kBatchKeys)) {
    const JsonField fields = row.parse(file);
    if (fields["error"]) continue;
    const std::string id = custom_id_of(row);
    if (id.empty() || !fields["response"]) refuse_keys(file, row, kBatchKeys);
    const auto found = fields["response"]["body"]["choices"].items();
    if (!found.empty()) choices[id] = found[0];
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
    if (!row["prompt_token_ids"] || !row["token_ids"]) {
      throw InputError(
          fmt::format("{}, line {}: expected the keys prompt_token_ids and token_ids", source, number));
    }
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

std::vector<UserPrompt> read_user_prompts(const std::filesystem::path& file, const std::string& key,
                                          const std::filesystem::path& batch_output) {
  const bool is_answered = !batch_output.empty();
  auto choices = is_answered ? read_batch_output(batch_output) : std::map<std::string, JsonField>();
  const std::string keys = key.empty() ? kPromptKeys : key;
  std::vector<UserPrompt> prompts;
  size_t empty_chats = 0;
  for (const Row& row : read_rows(file, keys)) {
    JsonField choice;
    if (is_answered) {
      // A batch goes on past bad lines and repeated ids, which therefore have no reply.
      const auto found = choices.extract(custom_id_of(row));
      if (!found) continue;
      choice = found.mapped();
    }
    std::optional<PromptRow> read = read_prompt_row(file, row, row.parse(file), key);
    if (!read) refuse_keys(file, row, keys, kPromptKeyAdvice);
    if (read->asks_nothing()) {
      ++empty_chats;
      continue;
    }
    UserPrompt& given = prompts.emplace_back();
    given.prompt = std::move(read->prompt);
    given.raw = read->raw;
    if (!is_answered) continue;
    given.reply = choice["message"]["content"].otherwise(choice["text"]).text_or("");
    given.reply_ended = choice["finish_reason"].text_or("") == "stop";
  }
  note_empty_chats(file, empty_chats, prompts.size());
  if (prompts.empty())
    throw InputError(fmt::format("no custom_id of {} is in {}", batch_output.string(), file.string()));
  return prompts;
}

}  // namespace gorgon
