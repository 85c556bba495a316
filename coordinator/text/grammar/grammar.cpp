#include "coordinator/text/grammar/grammar.h"

#include <support/logging.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "coordinator/text/utf8.h"

// xgrammar leaves these two to its user. Its warnings are about input that is refused or checked before it.
namespace xgrammar {

void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  constexpr std::string_view kCondition = " is false: ";
  constexpr size_t kMaxBytes = 300;
  const size_t condition = message.rfind(kCondition);
  const size_t start = condition == std::string::npos ? 0 : condition + kCondition.size();
  throw std::runtime_error(
      gorgon::utf8::repair(message.substr(start, std::min(message.find('\n', start) - start, kMaxBytes))));
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

}  // namespace xgrammar

namespace gorgon::grammar {
namespace {

using Json = nlohmann::ordered_json;

Json ebnf_tag(const xgrammar::Grammar& grammar) {
  return {{"type", "grammar"}, {"grammar", grammar.ToString()}};
}

// As one of xgrammar's structural tags.
Json tag_of(const Rule& rule) {
  Json parts = Json::array();
  for (const Rule& part : rule.parts) parts.push_back(tag_of(part));
  switch (rule.kind) {
    case Rule::Kind::Literal:
      return {{"type", "const_string"}, {"value", rule.text}};
    case Rule::Kind::Schema:
      // One fixed layout: the model cannot lose itself in white space, and more of the text is forced.
      return ebnf_tag(xgrammar::Grammar::FromJSONSchema(rule.text, /*any_whitespace=*/false));
    case Rule::Kind::Regex:
      return ebnf_tag(xgrammar::Grammar::FromRegex(rule.text));
    case Rule::Kind::Source:
      return ebnf_tag(rule.text.find("::=") != std::string::npos ? xgrammar::Grammar::FromEBNF(rule.text)
                                                                 : xgrammar::Grammar::FromLark(rule.text));
    case Rule::Kind::TextUntil:
      return {{"type", "any_text"}, {"excludes", Json::array({rule.text})}};
    case Rule::Kind::Sequence:
      return {{"type", "sequence"}, {"elements", parts}};
    case Rule::Kind::Either:
      return {{"type", "or"}, {"elements", parts}};
    case Rule::Kind::Optional:
      return {{"type", "optional"}, {"content", parts[0]}};
    case Rule::Kind::List:
      break;
  }
  const Json item = {{"type", "tag"}, {"begin", ""}, {"content", parts[0]}, {"end", ""}};
  return {{"type", "tags_with_separator"},
          {"tags", Json::array({item})},
          {"separator", rule.text},
          {"at_least_one", true}};
}

}  // namespace

bool is_marker(std::string_view token_text) {
  constexpr auto kMarkers =
      std::to_array<std::string_view>({"<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]",
                                       "<|python_tag|>", "<think>", "</think>"});
  return std::ranges::find(kMarkers, token_text) != kMarkers.end();
}

struct Vocabulary::Impl {
  xgrammar::TokenizerInfo tokens;
};

Vocabulary::Vocabulary(const Tokenizer& tokenizer, int model_vocab_size) {
  std::vector<std::string> texts(std::min(tokenizer.vocab_size(), model_vocab_size));
  for (TokenId token = 0; token < std::ssize(texts); ++token) {
    if (!tokenizer.is_special(token) || is_marker(tokenizer.token_bytes(token)))
      texts[token] = tokenizer.token_bytes(token);
  }
  impl_ = std::make_shared<Impl>(Impl{
      xgrammar::TokenizerInfo(texts, xgrammar::VocabType::RAW, model_vocab_size, std::vector<int32_t>())});
}

struct Grammar::Impl {
  xgrammar::CompiledGrammar compiled;
};

Grammar::Grammar(const Rule& rule, const Vocabulary& vocabulary) {
  // Its cache serves rules that repeat within this grammar. A shared one might be left halfway by a
  // WorkLimit.
  xgrammar::GrammarCompiler compiler(vocabulary.impl_->tokens, /*max_threads=*/1);
  const Json tag = {{"type", "structural_tag"}, {"format", tag_of(rule)}};
  impl_ = std::make_shared<Impl>(Impl{compiler.CompileStructuralTag(tag.dump())});
}

size_t Grammar::bytes() const { return impl_->compiled.MemorySizeBytes(); }

struct Matcher::Impl {
  xgrammar::GrammarMatcher matcher;
};

Matcher::Matcher(const Grammar& grammar)
    : impl_(std::make_unique<Impl>(Impl{xgrammar::GrammarMatcher(grammar.impl_->compiled)})) {}

Matcher::Matcher(const Matcher& other) : impl_(std::make_unique<Impl>(Impl{other.impl_->matcher.Fork()})) {}

Matcher::~Matcher() = default;

bool Matcher::accept(TokenId token) { return impl_->matcher.AcceptToken(token); }
bool Matcher::accept(const std::string& text) { return impl_->matcher.AcceptString(text); }
void Matcher::undo(int moves) { impl_->matcher.Rollback(moves); }
bool Matcher::may_end() const { return impl_->matcher.IsCompleted(); }
std::string Matcher::forced_text() { return impl_->matcher.FindJumpForwardString(); }

void Matcher::fill(std::span<uint32_t> mask) {
  int64_t words = std::ssize(mask);
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  impl_->matcher.FillNextTokenBitmask(&tensor);
}

}  // namespace gorgon::grammar
