#include "coordinator/text/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace gorgon::utf8 {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

struct Sequence {
  enum class Kind { Whole, Unfinished, IllFormed } kind;
  size_t length;
};

Sequence scan(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Sequence::Kind::Whole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Sequence::Kind::IllFormed, 1};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  for (size_t i = 1; i < length; ++i) {
    if (i == bytes.size()) return {Sequence::Kind::Unfinished, i};
    const int byte = static_cast<unsigned char>(bytes[i]);
    if (byte < low || byte > high) return {Sequence::Kind::IllFormed, i};
    low = 0x80;
    high = 0xBF;
  }
  return {Sequence::Kind::Whole, length};
}

utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<int32_t>(code)); }

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc orders marks by swapping neighbours, which takes minutes on a megabyte of them.
void order_marks(std::vector<int32_t>& codes) {
  const auto is_starter = [](int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    std::stable_sort(run, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
    run = end;
  }
}

}  // namespace

size_t valid_length(std::string_view bytes) {
  size_t length = 0;
  while (length < bytes.size()) {
    const Sequence next = scan(bytes.substr(length));
    if (next.kind != Sequence::Kind::Whole) break;
    length += next.length;
  }
  return length;
}

std::string take_whole(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Sequence next = scan(rest);
    if (next.kind == Sequence::Kind::Unfinished) break;
    text += next.kind == Sequence::Kind::Whole ? rest.substr(0, next.length) : kReplacement;
    rest.remove_prefix(next.length);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string repair(std::string bytes) {
  std::string text = take_whole(bytes);
  if (!bytes.empty()) text += kReplacement;
  return text;
}

Character first(std::string_view text) {
  int32_t code = 0;
  const auto length = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                       static_cast<utf8proc_ssize_t>(text.size()), &code);
  if (length < 1) return {U'\uFFFD', 1};
  return {static_cast<char32_t>(code), static_cast<size_t>(length)};
}

Character last(std::string_view text) {
  size_t start = text.size() - 1;
  while (start > 0 && is_continuation(text[start])) --start;
  return first(text.substr(start));
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category(code) >= UTF8PROC_CATEGORY_ZS && category(code) <= UTF8PROC_CATEGORY_ZP);
}

bool is_word(char32_t code) {
  const auto kind = category(code);
  return (kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NL) || kind == UTF8PROC_CATEGORY_PC ||
         code == 0x200C || code == 0x200D;
}

std::string_view trim_start(std::string_view text, CharacterClass is_trimmed) {
  while (!text.empty() && is_trimmed(first(text).code)) text.remove_prefix(first(text).length);
  return text;
}

std::string_view trim_end(std::string_view text, CharacterClass is_trimmed) {
  while (!text.empty() && is_trimmed(last(text).code)) text.remove_suffix(last(text).length);
  return text;
}

std::string normalize(std::string_view text, Form form) {
  if (std::all_of(text.begin(), text.end(), [](unsigned char byte) { return byte < 0x80; })) {
    return std::string(text);
  }
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (form == Form::NFC || form == Form::NFKC ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form == Form::NFKC || form == Form::NFKD ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> codes;
  while (!text.empty()) {
    const Character next = first(text);
    std::array<int32_t, 32> parts{};  // The longest decomposition has 18.
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(next.code), parts.data(), parts.size(),
                                               options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(next.length);
  }
  order_marks(codes);
  const auto count = static_cast<utf8proc_ssize_t>(codes.size());
  codes.push_back(0);  // Room for the terminator: the text is encoded in place.
  const auto length = utf8proc_reencode(codes.data(), count, options);
  return {reinterpret_cast<const char*>(codes.data()), static_cast<size_t>(length)};
}

}  // namespace gorgon::utf8
