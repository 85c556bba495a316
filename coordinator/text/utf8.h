#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gorgon::utf8 {

// The length of the longest prefix that is valid UTF-8.
size_t valid_length(std::string_view bytes);

// Removes from `bytes`, and returns, all but the start of an unfinished character at the end.
// Each ill-formed sequence becomes one U+FFFD, as the Unicode standard advises.
std::string take_whole(std::string& bytes);

// The same for all of `bytes`: an unfinished character becomes U+FFFD too.
std::string repair(std::string bytes);

struct Character {
  char32_t code = 0;
  size_t length = 0;  // In bytes.
};

// The functions below take valid text; these two need at least one character.
Character first(std::string_view text);
Character last(std::string_view text);

using CharacterClass = bool (*)(char32_t);
bool is_space(char32_t code);  // Unicode's White_Space.
bool is_word(char32_t code);   // \w in a regular expression.

std::string_view trim_start(std::string_view text, CharacterClass is_trimmed = is_space);
std::string_view trim_end(std::string_view text, CharacterClass is_trimmed = is_space);

enum class Form { NFC, NFD, NFKC, NFKD };
std::string normalize(std::string_view text, Form form);

}  // namespace gorgon::utf8
