#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "coordinator/text/regex.h"

// What happens to a text before merging. Every step takes and gives valid UTF-8.
namespace gorgon {

inline constexpr std::string_view kMetaspace = "\xE2\x96\x81";  // U+2581, SentencePiece's space.

using Normalizer = std::function<std::string(std::string_view text)>;

// A non-empty run of text that no token reaches out of.
struct Word {
  std::string_view text;
  bool starts_text = false;
};

using WordSink = std::function<void(Word)>;
using PreTokenizer = std::function<void(Word, const WordSink&)>;

Normalizer replace_matches(Regex pattern, std::string replacement);
std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// What becomes of the matches. The names are those of tokenizer.json.
enum class SplitBehavior { Removed, Isolated, MergedWithPrevious, MergedWithNext, Contiguous };
PreTokenizer split_at(Regex pattern, SplitBehavior behavior, bool invert = false);

enum class PrefixWhere { EveryWord, FirstWord };
enum class IfPresent { Keep, Double };  // What to do with a word that starts with the prefix already.
PreTokenizer add_prefix(std::string prefix, PrefixWhere where, IfPresent if_present);

PreTokenizer rewrite_words(Normalizer rewrite);

}  // namespace gorgon
