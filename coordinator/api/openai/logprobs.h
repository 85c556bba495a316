#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "coordinator/api/openai/json_text.h"
#include "core/step.h"

namespace gorgon {
class Tokenizer;
}

// The three shapes that OpenAI's clients know for token scores. A token that is not whole UTF-8 is named
// "bytes:\xe2\x80", and one without text, as when the tokenizer is null, "token_id:7".
namespace gorgon::openai {

// Where there is one score fewer than tokens, as for a prompt, the first token's is null.
struct ScoredTokens {
  std::span<const TokenId> tokens;
  std::span<const TokenScore> scores;
  std::shared_ptr<const void> owner;  // Of both.
};

// Where a choice's next token starts in its text, in characters.
struct TextCursor {
  size_t offset = 0;
};

// The lists tokens, token_logprobs, top_logprobs and text_offset. An echoed prompt, if it has tokens, begins
// them, and its offsets are places in `echoed_text`.
JsonText completion_logprobs(const ScoredTokens& echoed, std::string_view echoed_text,
                             const ScoredTokens& answer, const Tokenizer* tokenizer, TextCursor& cursor);

JsonText chat_logprobs(const ScoredTokens& answer, const Tokenizer* tokenizer);

// vLLM's prompt_logprobs: for each token, a map from token id to {logprob, rank, decoded_token}.
JsonText prompt_logprobs(const ScoredTokens& prompt, const Tokenizer* tokenizer);

JsonText token_ids(const ScoredTokens& scored);

}  // namespace gorgon::openai
