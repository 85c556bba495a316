#include "coordinator/text/calls/tool_format.h"

#include <fmt/core.h>

#include <random>

#include "coordinator/request/request.h"

namespace gorgon {
namespace {

constexpr size_t kMistralIdLength = 9;

bool is_mistral(ToolFormat format) {
  return format == ToolFormat::Mistral || format == ToolFormat::MistralArgs;
}

std::string letters_of(uint64_t number) {
  constexpr std::string_view kLetters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string letters;
  for (; letters.size() < kMistralIdLength; number /= kLetters.size())
    letters += kLetters[number % kLetters.size()];
  return letters;
}

}  // namespace

const CallSyntax& syntax_of(ToolFormat format) {
  static constexpr CallSyntax kLlama3{
      "<|python_tag|>", "", R"({"name": ")", R"(", "parameters": )", "}", "; ", "", true};
  static constexpr CallSyntax kHermes{
      "<tool_call>", "", "<tool_call>\n{\"name\": \"", R"(", "arguments": )", "}\n</tool_call>", "\n", ""};
  static constexpr CallSyntax kMistral{
      "[TOOL_CALLS]", "[TOOL_CALLS][", R"({"name": ")", R"(", "arguments": )", "}", ", ", "]"};
  static constexpr CallSyntax kMistralArgs{"[TOOL_CALLS]", "", "[TOOL_CALLS]", "[ARGS]", "", "", ""};
  if (format == ToolFormat::Llama3) return kLlama3;
  if (format == ToolFormat::Mistral) return kMistral;
  return format == ToolFormat::MistralArgs ? kMistralArgs : kHermes;
}

ToolFormat detect_tool_format(std::string_view chat_template) {
  const auto has = [&](std::string_view part) { return chat_template.find(part) != std::string_view::npos; };
  if (has("[TOOL_CALLS]")) return has("[ARGS]") ? ToolFormat::MistralArgs : ToolFormat::Mistral;
  // Some put XML between the same tags.
  if (has("<tool_call>"))
    return has("<function=") || has("<arg_key>") ? ToolFormat::Auto : ToolFormat::Hermes;
  return has("<|start_header_id|>") && has("ipython") ? ToolFormat::Llama3 : ToolFormat::Auto;
}

std::string calls_text(const std::vector<ToolCall>& calls, ToolFormat format) {
  const CallSyntax& syntax = syntax_of(format);
  std::string text(syntax.opening);
  for (const ToolCall& call : calls) {
    text += fmt::format("{}{}{}{}{}{}", &call == &calls.front() ? "" : syntax.separator, syntax.head,
                        call.name, syntax.middle, call.arguments, syntax.tail);
  }
  return text.append(syntax.closing);
}

std::string new_call_id(ToolFormat format) {
  thread_local std::random_device entropy;
  const auto draw = [] { return letters_of(std::uniform_int_distribution<uint64_t>()(entropy)); };
  return is_mistral(format) ? draw() : "call_" + draw() + draw();
}

std::string fitting_call_id(const std::string& id, ToolFormat format) {
  return !is_mistral(format) || id.size() == kMistralIdLength ? id : letters_of(std::hash<std::string>()(id));
}

}  // namespace gorgon
