#include "coordinator/text/tokenizer/tokenizer.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "coordinator/text/tokenizer/detokenizer.h"
#include "coordinator/text/tokenizer/tokenizer_files.h"
#include "coordinator/text/utf8.h"
#include "core/errors.h"

namespace gorgon {

class Tokenizer::Impl {
 public:
  explicit Impl(TokenizerData tokenizer) : data(std::move(tokenizer)), special(data.token_bytes.size()) {
    for (const AddedToken& token : data.added_tokens) {
      special[token.id] = token.special;
      if (token.normalized) {
        normalized_tokens_.add(normalize(token.content), token);
      } else {
        raw_tokens_.add(token.content, token);
      }
    }
    for (const std::string& bytes : data.token_bytes) longest = std::max(longest, bytes.size());
  }

  void encode(std::string_view text, std::vector<TokenId>& tokens) const {
    const auto add_token = [&](TokenId token) { tokens.push_back(token); };
    const auto encode_normalized = [&](Word word) { encode_word(word, 0, tokens); };
    const auto encode_raw = [&](Word word) {
      normalized_tokens_.split({normalize(word.text), word.starts_text}, encode_normalized, add_token);
    };
    raw_tokens_.split({text, true}, encode_raw, add_token);
  }

  bool has(TokenId token) const { return token >= 0 && token < std::ssize(data.token_bytes); }

  TokenizerData data;
  std::vector<bool> special;  // By id.
  size_t longest = 1;

 private:
  std::string normalize(std::string_view text) const {
    std::string result(text);
    for (const Normalizer& step : data.normalizers) result = step(result);
    return result;
  }

  void encode_word(Word word, size_t step, std::vector<TokenId>& tokens) const {
    if (step == data.pre_tokenizers.size()) {
      data.bpe.encode(word.text, tokens);
    } else {
      data.pre_tokenizers[step](word, [&](Word part) { encode_word(part, step + 1, tokens); });
    }
  }

  AddedTokenMatcher raw_tokens_;
  AddedTokenMatcher normalized_tokens_;
};

Tokenizer::Tokenizer(TokenizerData data) : impl_(std::make_shared<Impl>(std::move(data))) {}

Tokenizer Tokenizer::load(const std::filesystem::path& path) { return Tokenizer(read_tokenizer_files(path)); }

bool Tokenizer::is_in(const std::filesystem::path& folder) { return !find_tokenizer_file(folder).empty(); }

Tokenizer Tokenizer::of_bytes() {
  TokenizerData data;
  data.bpe.options.byte_level = true;
  for (TokenId byte = 0; byte < 256; ++byte) {
    data.token_bytes.emplace_back(1, static_cast<char>(byte));
    data.bpe.add_piece(data.token_bytes.back(), byte);
  }
  return Tokenizer(std::move(data));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, AddSpecial add_special) const {
  if (const size_t valid = utf8::valid_length(text); valid < text.size()) {
    throw RequestError(ErrorCode::InvalidArgument, fmt::format("the text is not UTF-8 at byte {}", valid));
  }
  std::vector<TokenId> tokens;
  impl_->encode(text, tokens);
  if (add_special == AddSpecial::Yes) {
    const TokenizerData& data = impl_->data;
    const bool has_bos = !tokens.empty() && !data.prefix.empty() && tokens[0] == data.prefix[0];
    if (!has_bos) tokens.insert(tokens.begin(), data.prefix.begin(), data.prefix.end());
    tokens.insert(tokens.end(), data.suffix.begin(), data.suffix.end());
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const TokenId> tokens, SkipSpecial skip_special) const {
  Detokenizer stream(*this, {}, skip_special);
  std::string text;
  for (const TokenId token : tokens) text += stream.push(token);
  return text + stream.finish();
}

std::string_view Tokenizer::token_bytes(TokenId token) const {
  return impl_->has(token) ? impl_->data.token_bytes[token] : std::string_view();
}

std::string Tokenizer::token_text(TokenId token) const {
  return utf8::repair(std::string(token_bytes(token)));
}

bool Tokenizer::is_special(TokenId token) const { return impl_->has(token) && impl_->special[token]; }
int Tokenizer::vocab_size() const { return static_cast<int>(impl_->data.token_bytes.size()); }
std::optional<TokenId> Tokenizer::bos() const { return impl_->data.bos; }
std::optional<TokenId> Tokenizer::eos() const { return impl_->data.eos; }
int Tokenizer::max_token_bytes() const { return static_cast<int>(impl_->longest); }
bool Tokenizer::strips_leading_space() const { return impl_->data.strips_leading_space; }

std::string_view Tokenizer::without_leading_space(std::string_view answer) const {
  return answer.substr(strips_leading_space() && answer.starts_with(' ') ? 1 : 0);
}

}  // namespace gorgon
