#include "coordinator/api/openai/logprobs.h"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon::openai {
namespace {

using nlohmann::json;

// JSON has no infinity; OpenAI writes this instead.
float finite(float logprob) { return std::max(-9999.0F, logprob); }

std::string_view bytes_of(TokenId token, const Tokenizer* tokenizer) {
  return tokenizer != nullptr ? tokenizer->token_bytes(token) : "";
}

std::string name_of(TokenId token, const Tokenizer* tokenizer) {
  const std::string_view bytes = bytes_of(token, tokenizer);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (tokenizer->token_text(token) == bytes) return std::string(bytes);
  std::string name = "bytes:";
  for (const unsigned char byte : bytes) name += fmt::format("\\x{:02x}", byte);
  return name;
}

size_t characters_begun(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

size_t characters_begun(TokenId token, const Tokenizer* tokenizer) {
  if (tokenizer == nullptr || tokenizer->is_special(token)) return 0;
  return characters_begun(tokenizer->token_bytes(token));
}

// How much of the text the token spells. Encoding may have added it, or a space at its start.
size_t bytes_spelled(TokenId token, const Tokenizer* tokenizer, std::string_view text) {
  const std::string_view bytes = bytes_of(token, tokenizer);
  if (text.starts_with(bytes)) return bytes.size();
  if (tokenizer->is_special(token)) return 0;
  if (bytes.starts_with(' ') && text.starts_with(bytes.substr(1))) return bytes.size() - 1;
  return std::min(bytes.size(), text.size());
}

// Scores are aligned with the last tokens.
const TokenScore* score_at(size_t index, std::span<const TokenId> tokens,
                           std::span<const TokenScore> scores) {
  const size_t from_end = tokens.size() - index;
  return from_end <= scores.size() ? &scores[scores.size() - from_end] : nullptr;
}

json chat_entry(TokenId token, float logprob, const Tokenizer* tokenizer) {
  const std::string_view bytes = bytes_of(token, tokenizer);
  json entry;
  entry["token"] = name_of(token, tokenizer);
  entry["logprob"] = finite(logprob);
  entry["bytes"] = std::vector<unsigned char>(bytes.begin(), bytes.end());
  return entry;
}

}  // namespace

void append_completion_logprobs(json& logprobs, std::span<const TokenId> tokens,
                                std::span<const TokenScore> scores, const Tokenizer* tokenizer,
                                TextCursor& cursor) {
  for (const char* list : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
    logprobs.emplace(list, json::array());
  }
  for (size_t index = 0; index < tokens.size(); ++index) {
    const std::string name = name_of(tokens[index], tokenizer);
    json logprob;
    json top;
    if (const TokenScore* score = score_at(index, tokens, scores)) {
      logprob = finite(score->logprob);
      // Where two tokens share a name, the likelier one keeps it.
      for (const TokenLogprob& other : score->top)
        top.emplace(name_of(other.token, tokenizer), finite(other.logprob));
      top.emplace(name, logprob);
    }
    logprobs["tokens"].push_back(name);
    logprobs["token_logprobs"].push_back(std::move(logprob));
    logprobs["top_logprobs"].push_back(std::move(top));
    logprobs["text_offset"].push_back(cursor.offset);
    cursor.offset += characters_begun(tokens[index], tokenizer);
  }
}

void append_echo_logprobs(json& logprobs, std::span<const TokenId> tokens, std::span<const TokenScore> scores,
                          const Tokenizer* tokenizer, std::string_view text, TextCursor& cursor) {
  append_completion_logprobs(logprobs, tokens, scores, tokenizer, cursor);
  json& offsets = logprobs["text_offset"];
  cursor.offset = 0;
  for (size_t index = 0; index < tokens.size(); ++index) {
    offsets[index] = cursor.offset;
    const size_t spelled = bytes_spelled(tokens[index], tokenizer, text);
    cursor.offset += characters_begun(text.substr(0, spelled));
    text.remove_prefix(spelled);
  }
  cursor.offset += characters_begun(text);
}

json chat_logprobs(std::span<const TokenId> tokens, std::span<const TokenScore> scores,
                   const Tokenizer* tokenizer) {
  json logprobs;
  json& content = logprobs["content"] = json::array();
  for (size_t index = 0; index < tokens.size(); ++index) {
    const TokenScore* score = score_at(index, tokens, scores);
    if (score == nullptr) continue;
    json entry = chat_entry(tokens[index], score->logprob, tokenizer);
    json& top = entry["top_logprobs"] = json::array();
    for (const TokenLogprob& other : score->top)
      top.push_back(chat_entry(other.token, other.logprob, tokenizer));
    content.push_back(std::move(entry));
  }
  return logprobs;
}

json prompt_logprobs(std::span<const TokenId> tokens, std::span<const TokenScore> scores,
                     const Tokenizer* tokenizer) {
  json list = json::array();
  for (size_t index = 0; index < tokens.size(); ++index) {
    json candidates;
    const auto add = [&](TokenId token, float logprob, json rank) {
      json entry;
      entry["logprob"] = finite(logprob);
      entry["rank"] = std::move(rank);
      entry["decoded_token"] = name_of(token, tokenizer);
      candidates.emplace(std::to_string(token), std::move(entry));
    };
    if (const TokenScore* score = score_at(index, tokens, scores)) {
      for (const TokenLogprob& other : score->top) add(other.token, other.logprob, candidates.size() + 1);
      add(tokens[index], score->logprob, nullptr);
    }
    list.push_back(std::move(candidates));
  }
  return list;
}

}  // namespace gorgon::openai
