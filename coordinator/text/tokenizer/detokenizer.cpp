#include "coordinator/text/tokenizer/detokenizer.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/utf8.h"

namespace gorgon {

Detokenizer::Detokenizer(Tokenizer tokenizer, std::span<const TokenId> prompt, SkipSpecial skip_special)
    : tokenizer_(std::move(tokenizer)),
      skip_special_(skip_special),
      strip_space_(tokenizer_.strips_leading_space() && std::ranges::all_of(prompt, [&](TokenId token) {
                     return visible_bytes(token, skip_special).empty();
                   })) {}

std::string_view Detokenizer::visible_bytes(TokenId token, SkipSpecial skip_special) const {
  const bool skipped = skip_special == SkipSpecial::Yes && tokenizer_.is_special(token);
  return skipped ? std::string_view() : tokenizer_.token_bytes(token);
}

std::string Detokenizer::push(TokenId token, SkipSpecial skip_special) {
  std::string_view bytes = visible_bytes(token, skip_special);
  if (bytes.empty()) return {};
  if (std::exchange(strip_space_, false) && bytes[0] == ' ') bytes.remove_prefix(1);
  held_ += bytes;
  return utf8::take_whole(held_);
}

std::string Detokenizer::finish() { return utf8::repair(std::exchange(held_, {})); }

}  // namespace gorgon
