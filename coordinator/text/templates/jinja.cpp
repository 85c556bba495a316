#include "coordinator/text/templates/jinja.h"

#include <fmt/core.h>
#include <jinja/parser.h>

#include <algorithm>
#include <set>

#include "coordinator/text/templates/jinja_nodes.h"
#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

using jinja::token;

constexpr int kMaxOpenBlocks = 200;  // Each elif counts, as the parser recurses for it.
constexpr int kMaxTagTokens = 1000;

// The parser has no limit on its recursion.
void check_nesting(const std::vector<token>& tokens) {
  static const std::set<std::string> kOpeners{"if", "for", "macro", "call", "filter"};
  std::vector<int> depths{0};
  for (auto start = tokens.begin(); start != tokens.end(); ++start) {
    if (start->t != token::open_statement && start->t != token::open_expression) continue;
    const auto end = std::find_if(start, tokens.end(), [](const token& next) {
      return next.t == token::close_statement || next.t == token::close_expression;
    });
    if (end - start > kMaxTagTokens)
      throw std::runtime_error(fmt::format("a tag has over {} tokens", kMaxTagTokens));
    if (start->t == token::open_expression || end - start < 2) continue;
    const std::string& name = start[1].value;
    const bool sets_block = name == "set" && std::ranges::find(start, end, token::equals, &token::t) == end;
    if (kOpeners.contains(name) || sets_block) depths.push_back(depths.back() + 1);
    if (name == "elif") ++depths.back();
    if (name.starts_with("end") && name != "endgeneration" && depths.size() > 1) depths.pop_back();
    if (depths.back() > kMaxOpenBlocks)
      throw std::runtime_error(fmt::format("its blocks are nested more than {} deep", kMaxOpenBlocks));
  }
}

// The parser would blame the operator's second half.
void check_operators(const std::vector<token>& tokens) {
  const auto doubled = std::ranges::adjacent_find(tokens, [](const token& left, const token& right) {
    return left.t == token::multiplicative_binary_operator && right.t == left.t;
  });
  if (doubled != tokens.end())
    throw std::runtime_error(
        fmt::format("the operator {}{} is not supported", doubled[0].value, doubled[1].value));
}

// The engine's messages quote the template over several lines, and name the node at fault.
[[noreturn]] void rethrow_briefly(const std::exception& error) {
  constexpr size_t kMaxBytes = 1000;
  std::string_view message = error.what();
  if (message.starts_with("\nError executing")) message.remove_prefix(message.find(": ") + 2);
  std::string line(message.substr(0, kMaxBytes));
  std::erase(line, '^');
  std::ranges::replace(line, '\n', ' ');
  throw std::runtime_error(std::string(utf8::trim_end(utf8::repair(std::move(line)))));
}

}  // namespace

JinjaTemplate::JinjaTemplate(const std::string& source) try {
  // The lexer would drop a template's first character, where a block follows it.
  const jinja::lexer_result lexed = jinja::lexer().tokenize("{##}\n" + source);
  check_nesting(lexed.tokens);
  check_operators(lexed.tokens);
  const auto program = std::make_shared<jinja::program>(jinja::parse_from_tokens(lexed));
  mend_body(program->body);
  program_ = program;
} catch (const std::exception& error) {
  rethrow_briefly(error);
}

std::string JinjaTemplate::render(const OrderedJson& variables, const RenderLimits& limits) const try {
  jinja::context globals;
  jinja::global_from_json(globals, variables, /*mark_input=*/false);
  return utf8::repair(run_mended(program_->body, globals, limits));
} catch (const std::exception& error) {
  rethrow_briefly(error);
}

}  // namespace gorgon
