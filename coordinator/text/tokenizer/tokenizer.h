#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/ids.h"

namespace gorgon {

// Whether to add the tokens, such as BOS, that the tokenizer puts around a text.
enum class AddSpecial : bool { No, Yes };

// Whether special tokens, such as an end token, appear in decoded text.
enum class SkipSpecial : bool { No, Yes };

struct TokenizerData;

// Text to tokens and back. Immutable, so thread-safe; copies are cheap and share one vocabulary.
class Tokenizer {
 public:
  // From a model folder, a tokenizer.json or a SentencePiece tokenizer.model. Throws InputError.
  static Tokenizer load(const std::filesystem::path& path);

  // Whether load() would find a tokenizer file in this folder.
  static bool is_in(const std::filesystem::path& folder);

  // Token i is byte i, and there are no others. For made-up weights that come without a tokenizer.
  static Tokenizer of_bytes();

  explicit Tokenizer(TokenizerData data);

  // Added tokens that are spelled out in the text become their ids, as in Transformers.
  // A text that already starts with BOS gets no second one. Throws RequestError unless it is UTF-8.
  std::vector<TokenId> encode(std::string_view text, AddSpecial add_special) const;

  // Always valid UTF-8: stray bytes become U+FFFD. For a continuation of a prompt, see Detokenizer.
  std::string decode(std::span<const TokenId> tokens, SkipSpecial skip_special = SkipSpecial::Yes) const;

  // What the token adds in the middle of a text, which may be part of a character.
  // Empty for an id without a token, as in the padding of a model's vocabulary.
  std::string_view token_bytes(TokenId token) const;
  std::string token_text(TokenId token) const;  // The same, as valid UTF-8.

  bool is_special(TokenId token) const;
  int vocab_size() const;  // One more than the highest id. The model's may be larger.
  std::optional<TokenId> bos() const;
  std::optional<TokenId> eos() const;

  // The longest token's length, by which a far too long prompt can be refused without encoding it.
  int max_token_bytes() const;

  // Whether encoding puts a space before the text, as SentencePiece does, which decoding takes off.
  bool strips_leading_space() const;

  // An answer keeps its first space. This takes it off where encoding, or a template, would add it again.
  std::string_view without_leading_space(std::string_view answer) const;

 private:
  class Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace gorgon
