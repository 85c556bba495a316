#pragma once

#include <string>
#include <vector>

namespace gorgon::grammar {

// What a text must look like, before it is compiled for a vocabulary.
struct Rule {
  enum class Kind {
    Literal,
    Schema,     // A result of enforceable_schema().
    Regex,      // A result of plain_regex().
    Source,     // A grammar in EBNF or Lark.
    TextUntil,  // Any text that does not contain `text`.
    Sequence,
    Either,
    Optional,  // Of one part.
    List,      // One part, once or more, with `text` in between.
  };

  Kind kind = Kind::Literal;
  std::string text = {};
  std::vector<Rule> parts = {};
};

inline Rule literal(std::string text) { return {Rule::Kind::Literal, std::move(text)}; }
inline Rule text_until(std::string end) { return {Rule::Kind::TextUntil, std::move(end)}; }
inline Rule sequence(std::vector<Rule> parts) { return {Rule::Kind::Sequence, {}, std::move(parts)}; }
inline Rule either(std::vector<Rule> parts) { return {Rule::Kind::Either, {}, std::move(parts)}; }
inline Rule optional(Rule part) { return {Rule::Kind::Optional, {}, {std::move(part)}}; }
inline Rule list(Rule part, std::string separator) {
  return {Rule::Kind::List, std::move(separator), {std::move(part)}};
}

}  // namespace gorgon::grammar
