#pragma once

#include <span>
#include <string>
#include <string_view>

#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon {

// Turns a stream of tokens into a stream of whole UTF-8. Copy it to fork a sequence.
// Without a prompt, the pieces add up to Tokenizer::decode() of the same tokens.
class Detokenizer {
 public:
  // After a prompt that has any text, the first token keeps its leading space.
  explicit Detokenizer(Tokenizer tokenizer, std::span<const TokenId> prompt = {},
                       SkipSpecial skip_special = SkipSpecial::Yes);

  // The new text. The start of an unfinished character is held back.
  std::string push(TokenId token) { return push(token, skip_special_); }
  std::string push(TokenId token, SkipSpecial skip_special);

  // What is still held back, as U+FFFD.
  std::string finish();

 private:
  std::string_view visible_bytes(TokenId token, SkipSpecial skip_special) const;

  Tokenizer tokenizer_;
  SkipSpecial skip_special_;
  bool strip_space_;
  std::string held_;
};

}  // namespace gorgon
