#pragma once

#include <algorithm>
#include <string_view>

namespace gorgon {

// For checks that scan JSON before a parser may have it. The text's size, if the string never ends.
inline size_t closing_quote(std::string_view text, size_t opening_quote) {
  size_t at = opening_quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

}  // namespace gorgon
