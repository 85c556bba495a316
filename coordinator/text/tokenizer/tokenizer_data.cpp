#include "coordinator/text/tokenizer/tokenizer_data.h"

#include <charconv>
#include <utility>

namespace gorgon {
namespace {

constexpr int64_t kMaxTokenId = (1 << 20) - 1;

}  // namespace

std::optional<TokenId> TokenizerData::find(std::string_view spelling) const {
  for (const AddedToken& token : added_tokens) {
    if (token.content == spelling) return token.id;
  }
  return bpe.find(spelling);
}

void TokenizerData::set_token_bytes(TokenId id, std::string bytes) {
  if (id >= std::ssize(token_bytes)) token_bytes.resize(id + 1);
  token_bytes[id] = std::move(bytes);
}

TokenId read_token_id(const JsonField& number) {
  return static_cast<TokenId>(number.integer(0, kMaxTokenId));
}

AddedToken read_added_token(TokenId id, const JsonField& entry) {
  const bool special = entry["special"].boolean_or(false);
  return {.id = id,
          .content = entry["content"].text(),
          .special = special,
          .normalized = entry["normalized"].boolean_or(!special),
          .single_word = entry["single_word"].boolean_or(false),
          .lstrip = entry["lstrip"].boolean_or(false),
          .rstrip = entry["rstrip"].boolean_or(false)};
}

std::optional<char> parse_byte_piece(std::string_view piece) {
  if (piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>')) return std::nullopt;
  unsigned char byte = 0;
  if (std::from_chars(&piece[3], &piece[5], byte, 16).ptr != &piece[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace gorgon
