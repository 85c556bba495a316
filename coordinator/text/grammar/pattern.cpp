#include "coordinator/text/grammar/pattern.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "coordinator/text/utf8.h"

namespace gorgon::grammar {
namespace {

constexpr char32_t kLastCode = 0x10FFFF;
constexpr int kMaxGroupDepth = 64;

using Codes = std::vector<std::pair<char32_t, char32_t>>;  // Inclusive ranges.

Codes complement(Codes codes) {
  std::ranges::sort(codes);
  Codes others;
  char32_t next = 0;
  for (const auto& [first, last] : codes) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCode) others.emplace_back(next, kLastCode);
  return others;
}

Codes joined(Codes codes, const Codes& more) {
  codes.insert(codes.end(), more.begin(), more.end());
  return codes;
}

Codes without(const Codes& codes, const Codes& removed) {
  return complement(joined(complement(codes), removed));
}

bool contains(const Codes& codes, char32_t code) {
  return std::ranges::any_of(codes, [&](auto range) { return range.first <= code && code <= range.second; });
}

// Dialects differ on \w, \d and \s beyond ASCII. Only what all of them match is generated.
struct CodeSet {
  Codes surely;
  Codes perhaps;

  static CodeSet exactly(const Codes& codes) { return {codes, codes}; }
  CodeSet negated() const { return {complement(perhaps), complement(surely)}; }
};

std::optional<CodeSet> named_set(char letter) {
  const Codes digits{{'0', '9'}};
  const Codes word{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  const Codes spaces{{'\t', '\r'}, {' ', ' '}};
  const Codes rare_spaces{{0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},
                          {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x202F},
                          {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  if (letter == 'd') return CodeSet{digits, joined(digits, {{0x80, kLastCode}})};
  if (letter == 'w') return CodeSet{word, joined(word, {{0x80, kLastCode}})};
  if (letter == 's') return CodeSet{spaces, joined(spaces, rare_spaces)};
  if (letter == 'D' || letter == 'W' || letter == 'S')
    return named_set(static_cast<char>(std::tolower(letter))).value().negated();
  return std::nullopt;
}

struct Term;
using Branch = std::vector<Term>;

// One character of `codes`, or a group if it has branches.
struct Term {
  Codes codes = {};
  std::vector<Branch> branches = {};
  Lengths count = {1, 1};
};

Term any_text() { return {.codes = {{0, kLastCode}}, .count = {}}; }

class Parser {
 public:
  Parser(std::string_view pattern, bool searches) : rest_(pattern), searches_(searches) {}

  Term parse() && {
    if (utf8::valid_length(rest_) < rest_.size()) throw PatternError("it is not UTF-8");
    Term whole = group(0, true);
    if (!rest_.empty()) throw PatternError("it has an unmatched ')'");
    return whole;
  }

 private:
  bool take(std::string_view prefix) {
    const bool found = rest_.starts_with(prefix);
    if (found) rest_.remove_prefix(prefix.size());
    return found;
  }

  bool ends_branch() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

  char32_t next_code() {
    if (rest_.empty()) throw PatternError("it ends in the middle of a class or an escape");
    const utf8::Character next = utf8::first(rest_);
    rest_.remove_prefix(next.length);
    return next.code;
  }

  Term group(int depth, bool at_start) {
    if (depth > kMaxGroupDepth) throw PatternError("its groups are nested too deeply");
    Term term;
    do {
      term.branches.push_back(branch(depth, at_start));
    } while (take("|"));
    return term;
  }

  Branch branch(int depth, bool at_start) {
    const bool starts = at_start && take("^");
    const int ends_before = ends_;
    Branch terms;
    while (!ends_branch()) {
      if (take("$")) {
        ++ends_;
        continue;
      }
      const int ends_so_far = ends_;
      if (ends_so_far > ends_before) throw PatternError("'$' before the end is not supported");
      terms.push_back(atom(depth, at_start && terms.empty()));
      terms.back().count = count();
      if (ends_ > ends_so_far && terms.back().count.most > 1)
        throw PatternError("'$' in a repeated group is not supported");
    }
    // "^s3://" asks for a prefix, and "\.txt$" for a suffix.
    const bool ends = ends_ > ends_before;
    if (searches_ && depth == 0 && starts && !ends) terms.push_back(any_text());
    if (searches_ && depth == 0 && ends && !starts && !has_inner_start_)
      terms.insert(terms.begin(), any_text());
    has_inner_start_ |= starts && depth > 0;
    return terms;
  }

  Term atom(int depth, bool at_start) {
    if (take("(")) {
      if (take("?=") || take("?!") || take("?<=") || take("?<!"))
        throw PatternError("lookaround is not supported");
      if (take("?<") || take("?P<")) {
        rest_.remove_prefix(std::min(rest_.find('>'), rest_.size() - 1) + 1);
      } else if (!take("?:") && take("?")) {
        throw PatternError("inline flags are not supported");
      }
      Term inner = group(depth + 1, at_start);
      if (!take(")")) throw PatternError("it has an unclosed '('");
      return inner;
    }
    if (take("[")) return {bracketed().surely};
    if (take(".")) return {complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    if (take("^")) throw PatternError("'^' after the start is not supported");
    if (take("*") || take("+") || take("?")) throw PatternError("it has a count with nothing to repeat");
    return {single().surely};
  }

  CodeSet single() {
    if (rest_.size() > 1 && rest_[0] == '\\') {
      if (const std::optional<CodeSet> set = named_set(rest_[1])) {
        rest_.remove_prefix(2);
        return *set;
      }
    }
    const char32_t code = take("\\") ? escaped() : next_code();
    return CodeSet::exactly({{code, code}});
  }

  char32_t escaped() {
    const char32_t code = next_code();
    if (code >= 0x80 || std::isalnum(static_cast<int>(code)) == 0) return code;
    if (const size_t at = std::string_view("tnvfr").find(static_cast<char>(code));
        at != std::string_view::npos)
      return '\t' + at;
    const std::string_view digits = rest_.substr(0, code == 'x' ? 2 : 4);
    uint32_t value = 0;
    if ((code != 'x' && code != 'u') || digits.empty() ||
        std::from_chars(digits.begin(), digits.end(), value, 16).ptr != digits.end()) {
      throw PatternError(fmt::format("the escape \\{} is not supported", static_cast<char>(code)));
    }
    rest_.remove_prefix(digits.size());
    return value;
  }

  CodeSet bracketed() {
    const auto is_one = [](const CodeSet& set) {
      return set.perhaps.size() == 1 && set.perhaps[0].first == set.perhaps[0].second;
    };
    const bool negated = take("^");
    CodeSet all;
    do {
      CodeSet item = single();
      if (is_one(item) && !rest_.starts_with("-]") && take("-")) {
        const CodeSet last = single();
        if (!is_one(last) || last.surely[0] < item.surely[0])
          throw PatternError("it has a bad range in a class");
        item = CodeSet::exactly({{item.surely[0].first, last.surely[0].first}});
      }
      all = {joined(std::move(all.surely), item.surely), joined(std::move(all.perhaps), item.perhaps)};
    } while (!take("]"));
    return negated ? all.negated() : all;
  }

  std::optional<int64_t> number() {
    if (rest_.empty() || std::isdigit(static_cast<unsigned char>(rest_[0])) == 0) return std::nullopt;
    int32_t value = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (error != std::errc()) throw PatternError("it has a count that is too large");
    rest_ = {end, rest_.end()};
    return value;
  }

  Lengths count() {
    const std::string_view before = rest_;
    Lengths times;
    if (take("+")) {
      times.least = 1;
    } else if (take("?")) {
      times.most = 1;
    } else if (take("{")) {
      const std::optional<int64_t> least = number();
      const std::optional<int64_t> most = take(",") ? number() : least;
      if ((!least && !most) || !take("}")) {
        rest_ = before;  // The brace is a literal.
        return {1, 1};
      }
      times = {least.value_or(0), most.value_or(kUnbounded)};
      if (times.least > times.most) throw PatternError("it has a count whose least is above its most");
    } else if (!take("*")) {
      return {1, 1};
    }
    take("?");  // Laziness does not change what matches.
    return times;
  }

  std::string_view rest_;
  bool searches_;
  int ends_ = 0;  // How many '$' were read.
  bool has_inner_start_ = false;
};

Lengths lengths_of(const Term& term) {
  Lengths once = term.branches.empty() ? Lengths{1, 1} : Lengths{kUnbounded, 0};
  for (const Branch& branch : term.branches) {
    Lengths sum{0, 0};
    for (const Term& part : branch) {
      const Lengths added = lengths_of(part);
      sum = {std::min(sum.least + added.least, kUnbounded), std::min(sum.most + added.most, kUnbounded)};
    }
    once = {std::min(once.least, sum.least), std::max(once.most, sum.most)};
  }
  return {std::min(once.least * term.count.least, kUnbounded),
          std::min(once.most * term.count.most, kUnbounded)};
}

// Lengths can be enforced where one repeated character accounts for all the variation.
void fit_lengths(Term& whole, Lengths wanted) {
  const Lengths natural = lengths_of(whole);
  if (natural.least >= wanted.least && natural.most <= wanted.most) return;
  std::vector<Term*> varying;
  for (Term& term : whole.branches[0]) {
    if (const Lengths own = lengths_of(term); own.least != own.most) varying.push_back(&term);
  }
  if (whole.branches.size() > 1 || varying.size() != 1 || !varying[0]->branches.empty())
    throw PatternError("minLength and maxLength are enforced only beside a pattern with one repeated class");
  Lengths& count = varying[0]->count;
  const int64_t fixed = natural.least - count.least;
  count.least = std::max(count.least, wanted.least - fixed);
  if (wanted.most < kUnbounded) count.most = std::min(count.most, wanted.most - fixed);
  if (count.least > count.most) throw PatternError("no match has a length from minLength to maxLength");
}

std::string class_text(const Codes& codes) {
  std::string text;
  for (const auto& [first, last] : without(codes, {{0xD800, 0xDFFF}})) {
    text += fmt::format("\\U{:08x}", static_cast<uint32_t>(first));
    if (last > first) text += fmt::format("-\\U{:08x}", static_cast<uint32_t>(last));
  }
  if (text.empty()) throw PatternError("it has a class that no character can match");
  return "[" + text + "]";
}

std::string json_class_text(const Term& term) {
  const Codes plain = without(term.codes, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
  Codes escapes;
  for (const auto& [code, letter] : Codes{{'"', '"'}, {'\\', '\\'}, {'\n', 'n'}, {'\t', 't'}}) {
    if (contains(term.codes, code)) escapes.emplace_back(letter, letter);
  }
  // A counted group of a wide class would have every token tried at every step.
  const bool wide_and_counted = contains(term.codes, kLastCode) && term.count.most < kUnbounded;
  if (escapes.empty() || wide_and_counted) return class_text(plain);
  const std::string escape = class_text({{'\\', '\\'}}) + class_text(escapes);
  return "(" + (plain.empty() ? escape : class_text(plain) + "|" + escape) + ")";
}

std::string text_of(const Term& term, bool in_json) {
  std::string text;
  if (term.branches.empty()) {
    text = in_json ? json_class_text(term) : class_text(term.codes);
  } else {
    for (const Branch& branch : term.branches) {
      text += text.empty() ? "(" : "|";
      for (const Term& part : branch) text += text_of(part, in_json);
    }
    text += ")";
  }
  const auto [least, most] = term.count;
  if (most == kUnbounded) return text + (least == 0 ? "*" : least == 1 ? "+" : fmt::format("{{{},}}", least));
  return least == 1 && most == 1 ? text : fmt::format("{}{{{},{}}}", text, least, most);
}

}  // namespace

std::string plain_regex(std::string_view pattern) { return text_of(Parser(pattern, false).parse(), false); }

std::string json_string_regex(std::string_view pattern, Lengths lengths) {
  Term whole = pattern.empty() ? Term{.branches = {{any_text()}}} : Parser(pattern, true).parse();
  fit_lengths(whole, lengths);
  // The unprintable character, which never appears, keeps xgrammar from applying JSON's escapes again.
  return text_of(whole, true) + "\x7f{0}";
}

}  // namespace gorgon::grammar
