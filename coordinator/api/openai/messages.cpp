#include "coordinator/api/openai/messages.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"

namespace gorgon::openai {
namespace {

using nlohmann::json;

// Empty if the key is missing or null.
std::string text_at(const json& object, const std::string& key, const std::string& where) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? "" : read_json<std::string>(*found, where + "." + key);
}

void read_content(const json& content, const std::string& where, ChatMessage& message) {
  message.has_content = true;
  if (!content.is_array()) {
    message.content = read_json<std::string>(content, where);
    return;
  }
  for (const json& part : content) {
    const std::string type = part.is_object() ? text_at(part, "type", where + "[]") : "";
    if (type == "thinking" || type == "reasoning") {
      message.reasoning += text_at(part, part.contains(type) ? type : "text", where + "[]");
      continue;
    }
    if (!part.is_string() && type != "text" && type != "input_text" && type != "output_text" &&
        type != "refusal")
      refuse(fmt::format("{} has a part whose type is not 'text'; no other is supported", where));
    if (!message.parts.empty()) message.content += '\n';
    const json& text = part.is_string() ? part : part.value(type == "refusal" ? type : "text", json());
    message.content +=
        message.parts.emplace_back(read_json<std::string>(text, "the text of each part of " + where));
  }
}

ToolCall read_function(const json& function, const std::string& where) {
  if (!function.is_object()) refuse(where + " must be an object with a name and arguments");
  ToolCall call{.name = read_json<std::string>(function.value("name", json()), where + ".name")};
  const json arguments = function.value("arguments", json());
  call.arguments = arguments.is_structured() ? dump_json(arguments) : text_at(function, "arguments", where);
  return call;
}

void read_tool_calls(const json& calls, const std::string& where, ChatMessage& message) {
  if (!calls.is_array()) refuse(where + " must be a list");
  for (const json& entry : calls) {
    const std::string place = fmt::format("{}[{}]", where, message.tool_calls.size());
    if (!entry.is_object()) refuse(place + " must be an object");
    message.tool_calls.push_back(read_function(entry.value("function", json()), place + ".function"));
    message.tool_calls.back().id = text_at(entry, "id", place);
  }
}

ChatMessage read_message(const json& given, const std::string& where) {
  if (!given.is_object()) refuse(fmt::format("{} must be an object with a role and a content", where));
  ChatMessage message{.role = read_json<std::string>(given.value("role", json()), where + ".role"),
                      .has_content = false};
  if (message.role == "function") message.role = "tool";
  json others;
  for (const auto& [name, value] : given.items()) {
    if (value.is_null() || name == "role") continue;
    if (name == "content") {
      read_content(value, where + ".content", message);
    } else if (name == "tool_calls") {
      read_tool_calls(value, where + ".tool_calls", message);
    } else if (name == "function_call") {
      message.tool_calls.push_back(read_function(value, where + ".function_call"));
    } else if (name == "name" || name == "tool_call_id") {
      (name == "name" ? message.name : message.tool_call_id) = text_at(given, name, where);
    } else if ((name == "reasoning_content" || name == "reasoning" || name == "thinking") &&
               value.is_string()) {
      if (message.reasoning.empty()) message.reasoning = value;
    } else {
      others[name] = value;
    }
  }
  if (!message.has_content && message.role != "assistant") refuse(where + ".content must be a string");
  if (!others.is_null()) message.other_fields = dump_json(others);
  return message;
}

}  // namespace

Chat read_chat(const json& messages) {
  if (!messages.is_array() || messages.empty()) refuse("messages must be a list of at least one message");
  Chat chat;
  for (const json& message : messages)
    chat.push_back(read_message(message, fmt::format("messages[{}]", chat.size())));
  return chat;
}

}  // namespace gorgon::openai
