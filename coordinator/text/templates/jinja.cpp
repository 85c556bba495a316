#include "coordinator/text/templates/jinja.h"

#include <array>
#include <ctime>
#include <minja.hpp>

#include "coordinator/text/text_steps.h"
#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

using minja::Value;
using Context = std::shared_ptr<minja::Context>;

bool is_python_space(char32_t code) { return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F); }

// minja's own knows only ASCII spaces.
Value trim(const Context& /*context*/, minja::ArgumentsValue& arguments) {
  arguments.expectArgs("trim", {1, 1}, {0, 0});
  if (arguments.args[0].is_null()) return "";
  const std::string text = arguments.args[0].to_str();
  return std::string(utf8::trim_end(utf8::trim_start(text, is_python_space), is_python_space));
}

Value strftime_now(const Context& /*context*/, minja::ArgumentsValue& arguments) {
  arguments.expectArgs("strftime_now", {1, 1}, {0, 0});
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  const size_t length = std::strftime(text.data(), text.size(), arguments.args[0].to_str().c_str(), &local);
  return std::string(text.data(), length);
}

// Like Jinja, reads CRLF as a newline and drops the source's last newline, before any other trimming.
std::string tidy_newlines(std::string_view source) {
  std::string text = replace_all(source, "\r\n", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

Value object_of(const JinjaTemplate::Strings& strings) {
  Value object = Value::object();
  for (const auto& [key, text] : strings) object.set(key, text);
  return object;
}

}  // namespace

JinjaTemplate::JinjaTemplate(std::string_view source)
    : root_(minja::Parser::parse(
          tidy_newlines(source),
          {.trim_blocks = true, .lstrip_blocks = true, .keep_trailing_newline = true})) {}

std::string JinjaTemplate::render(const std::vector<Strings>& messages, bool add_generation_prompt,
                                  const Strings& variables) const {
  Value list = Value::array();
  for (const Strings& message : messages) list.push_back(object_of(message));
  Value globals = object_of(variables);
  globals.set("messages", list);
  globals.set("add_generation_prompt", add_generation_prompt);
  globals.set("trim", Value::callable(trim));
  globals.set("strftime_now", Value::callable(strftime_now));
  return root_->render(minja::Context::make(std::move(globals)));
}

}  // namespace gorgon
