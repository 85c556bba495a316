#include "coordinator/text/text_steps.h"

#include <utility>

namespace gorgon {
namespace {

bool joins_previous(SplitBehavior behavior, bool previous_is_match, bool is_match) {
  switch (behavior) {
    case SplitBehavior::MergedWithPrevious:
      return is_match && !previous_is_match;
    case SplitBehavior::MergedWithNext:
      return previous_is_match && !is_match;
    case SplitBehavior::Contiguous:
      return is_match == previous_is_match;
    default:
      return false;
  }
}

}  // namespace

Normalizer replace_matches(Regex pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](std::string_view text) {
    std::string result;
    pattern.partition(text, [&](std::string_view part, bool is_match) {
      result += is_match ? std::string_view(replacement) : part;
    });
    return result;
  };
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  size_t found = 0;
  while (!from.empty() && (found = text.find(from)) != std::string_view::npos) {
    result.append(text.substr(0, found)).append(to);
    text.remove_prefix(found + from.size());
  }
  return result.append(text);
}

PreTokenizer split_at(Regex pattern, SplitBehavior behavior, bool invert) {
  return [pattern = std::move(pattern), behavior, invert](Word word, const WordSink& sink) {
    std::string_view pending;
    bool previous_is_match = false;
    const auto flush = [&] {
      if (pending.empty() || (behavior == SplitBehavior::Removed && previous_is_match)) return;
      sink({pending, word.starts_text && pending.data() == word.text.data()});
    };
    pattern.partition(word.text, [&](std::string_view part, bool matched) {
      const bool is_match = matched != invert;
      if (!pending.empty() && joins_previous(behavior, previous_is_match, is_match)) {
        pending = {pending.data(), pending.size() + part.size()};
      } else {
        flush();
        pending = part;
      }
      previous_is_match = is_match;
    });
    flush();
  };
}

PreTokenizer add_prefix(std::string prefix, PrefixWhere where, IfPresent if_present) {
  return [prefix = std::move(prefix), where, if_present](Word word, const WordSink& sink) {
    const bool wanted = where == PrefixWhere::EveryWord || word.starts_text;
    if (!wanted || (if_present == IfPresent::Keep && word.text.starts_with(prefix))) {
      sink(word);
    } else {
      sink({prefix + std::string(word.text), word.starts_text});
    }
  };
}

PreTokenizer rewrite_words(Normalizer rewrite) {
  return [rewrite = std::move(rewrite)](Word word, const WordSink& sink) {
    const std::string text = rewrite(word.text);
    if (!text.empty()) sink({text, word.starts_text});
  };
}

}  // namespace gorgon
