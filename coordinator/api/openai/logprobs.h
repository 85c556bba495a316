#pragma once

#include <span>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "core/step.h"

namespace gorgon {
class Tokenizer;
}

// The three shapes that OpenAI's clients know for token scores. A token that is not whole UTF-8 is named
// "bytes:\xe2\x80", and one without text, as when the tokenizer is null, "token_id:7".
// Where there is one score fewer than tokens, as for a prompt, the first token's is null.
namespace gorgon::openai {

// Where a choice's next token starts in its text, in characters.
struct TextCursor {
  size_t offset = 0;
};

// Appends to the lists tokens, token_logprobs, top_logprobs and text_offset of `logprobs`.
void append_completion_logprobs(nlohmann::json& logprobs, std::span<const TokenId> tokens,
                                std::span<const TokenScore> scores, const Tokenizer* tokenizer,
                                TextCursor& cursor);

// The same for an echoed prompt, which begins the lists. The offsets are places in its text.
void append_echo_logprobs(nlohmann::json& logprobs, std::span<const TokenId> tokens,
                          std::span<const TokenScore> scores, const Tokenizer* tokenizer,
                          std::string_view text, TextCursor& cursor);

nlohmann::json chat_logprobs(std::span<const TokenId> tokens, std::span<const TokenScore> scores,
                             const Tokenizer* tokenizer);

// vLLM's prompt_logprobs: for each token, a map from token id to {logprob, rank, decoded_token}.
nlohmann::json prompt_logprobs(std::span<const TokenId> tokens, std::span<const TokenScore> scores,
                               const Tokenizer* tokenizer);

}  // namespace gorgon::openai
