#include "coordinator/api/openai/logprobs.h"

#include <algorithm>
#include <unordered_set>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon::openai {
namespace {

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
const TokenScore* score_at(size_t index, const ScoredTokens& scored) {
  const size_t from_end = scored.tokens.size() - index;
  return from_end <= scored.scores.size() ? &scored.scores[scored.scores.size() - from_end] : nullptr;
}

std::vector<size_t> text_offsets(std::span<const TokenId> echoed, std::string_view text,
                                 std::span<const TokenId> answer, const Tokenizer* tokenizer,
                                 TextCursor& cursor) {
  std::vector<size_t> offsets;
  for (const TokenId token : echoed) {
    offsets.push_back(cursor.offset);
    const size_t spelled = bytes_spelled(token, tokenizer, text);
    cursor.offset += characters_begun(text.substr(0, spelled));
    text.remove_prefix(spelled);
  }
  cursor.offset += characters_begun(text);
  for (const TokenId token : answer) {
    offsets.push_back(cursor.offset);
    cursor.offset += characters_begun(token, tokenizer);
  }
  return offsets;
}

void write_top_map(JsonText& out, TokenId chosen, const TokenScore& score, const Tokenizer* tokenizer) {
  std::unordered_set<std::string> names;
  // Where two tokens share a name, the likelier one keeps it.
  const auto add = [&](TokenId token, float logprob) {
    const auto [name, is_new] = names.insert(name_of(token, tokenizer));
    if (!is_new) return;
    (out << (names.size() == 1 ? "{" : ",")).quoted(*name) << ":";
    out.real(finite(logprob));
  };
  for (const TokenLogprob& other : score.top) add(other.token, other.logprob);
  add(chosen, score.logprob);
  out << "}";
}

// Without its closing brace.
void begin_chat_entry(JsonText& out, TokenId token, float logprob, const Tokenizer* tokenizer) {
  (out << R"({"token":)").quoted(name_of(token, tokenizer)) << R"(,"logprob":)";
  out.real(finite(logprob)) << R"(,"bytes":[)";
  const char* comma = "";
  for (const unsigned char byte : bytes_of(token, tokenizer))
    (out << std::exchange(comma, ",")).integer(byte);
  out << "]";
}

void write_candidates(JsonText& out, TokenId chosen, const TokenScore& score, const Tokenizer* tokenizer) {
  const char* separator = "{";
  const auto add = [&](TokenId token, float logprob, const std::string& rank) {
    (out << std::exchange(separator, ",") << "\"").integer(token) << R"(":{"logprob":)";
    out.real(finite(logprob)) << R"(,"rank":)" << rank << R"(,"decoded_token":)";
    out.quoted(name_of(token, tokenizer)) << "}";
  };
  int rank = 0;
  for (const TokenLogprob& other : score.top) add(other.token, other.logprob, std::to_string(++rank));
  if (std::ranges::count(score.top, chosen, &TokenLogprob::token) == 0) add(chosen, score.logprob, "null");
  out << "}";
}

JsonText list_of(size_t count, JsonText::ItemWriter write) {
  JsonText list;
  (list << "[").items(count, std::move(write)) << "]";
  return list;
}

}  // namespace

JsonText completion_logprobs(const ScoredTokens& echoed, std::string_view echoed_text,
                             const ScoredTokens& answer, const Tokenizer* tokenizer, TextCursor& cursor) {
  const size_t count = echoed.tokens.size() + answer.tokens.size();
  const auto list = [&](auto write) {
    return list_of(count, [=](size_t index, JsonText& item) {
      const bool is_echoed = index < echoed.tokens.size();
      const ScoredTokens& scored = is_echoed ? echoed : answer;
      if (!is_echoed) index -= echoed.tokens.size();
      write(item, scored.tokens[index], score_at(index, scored));
    });
  };
  JsonText out;
  out << R"({"tokens":)" << list([=](JsonText& item, TokenId token, const TokenScore*) {
    item.quoted(name_of(token, tokenizer));
  });
  out << R"(,"token_logprobs":)" << list([](JsonText& item, TokenId, const TokenScore* score) {
    score == nullptr ? item << "null" : item.real(finite(score->logprob));
  });
  out << R"(,"top_logprobs":)" << list([=](JsonText& item, TokenId token, const TokenScore* score) {
    if (score != nullptr) return write_top_map(item, token, *score, tokenizer);
    item << "null";
  });
  out << R"(,"text_offset":)"
      << list_of(count,
                 [offsets = text_offsets(echoed.tokens, echoed_text, answer.tokens, tokenizer, cursor)](
                     size_t index, JsonText& item) { item.integer(static_cast<int64_t>(offsets[index])); })
      << "}";
  return out;
}

JsonText chat_logprobs(const ScoredTokens& answer, const Tokenizer* tokenizer) {
  JsonText out;
  out << R"({"content":)" << list_of(answer.scores.size(), [=](size_t index, JsonText& item) {
    const TokenScore& score = answer.scores[index];
    begin_chat_entry(item, answer.tokens.last(answer.scores.size())[index], score.logprob, tokenizer);
    item << R"(,"top_logprobs":[)";
    for (const TokenLogprob& other : score.top) {
      if (&other != score.top.data()) item << ",";
      begin_chat_entry(item, other.token, other.logprob, tokenizer);
      item << "}";
    }
    item << "]}";
  }) << "}";
  return out;
}

JsonText prompt_logprobs(const ScoredTokens& prompt, const Tokenizer* tokenizer) {
  return list_of(prompt.tokens.size(), [=](size_t index, JsonText& item) {
    const TokenScore* score = score_at(index, prompt);
    if (score != nullptr) return write_candidates(item, prompt.tokens[index], *score, tokenizer);
    item << "null";
  });
}

JsonText token_ids(const ScoredTokens& scored) {
  return list_of(scored.tokens.size(),
                 [=](size_t index, JsonText& item) { item.integer(scored.tokens[index]); });
}

}  // namespace gorgon::openai
