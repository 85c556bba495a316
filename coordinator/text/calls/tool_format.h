#pragma once

#include <string>
#include <string_view>
#include <vector>

// How each family of models writes a call of a tool.
namespace gorgon {

struct ToolCall;

enum class ToolFormat {
  Auto,         // Whichever the chat template has.
  Llama3,       // {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>
  Hermes,       // <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>, as also in Qwen
  Mistral,      // [TOOL_CALLS][{"name": "f", "arguments": {...}}, ...]
  MistralArgs,  // [TOOL_CALLS]f[ARGS]{...}, perhaps with [CALL_ID]id before [ARGS]
};

// Calls are written as: opening, then each (head, name, middle, arguments, tail) with separators, then
// closing.
struct CallSyntax {
  std::string_view marker;  // Where calls begin, in an answer that has other text too.
  std::string_view opening;
  std::string_view head;
  std::string_view middle;
  std::string_view tail;
  std::string_view separator;  // Unused where a turn has one call.
  std::string_view closing;
  bool one_call = false;
};

const CallSyntax& syntax_of(ToolFormat format);

// Auto, if the template has none of the formats.
ToolFormat detect_tool_format(std::string_view chat_template);

std::string calls_text(const std::vector<ToolCall>& calls, ToolFormat format);

std::string new_call_id(ToolFormat format);

// Mistral's templates insist on nine letters or digits. Equal ids stay equal.
std::string fitting_call_id(const std::string& id, ToolFormat format);

}  // namespace gorgon
