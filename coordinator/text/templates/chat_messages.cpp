#include "coordinator/text/templates/chat_messages.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

using Json = OrderedJson;

constexpr const char* kProbe = "gorgon_probe";
constexpr int kProbeSteps = 100'000;
constexpr size_t kMaxMessages = 20'000;  // Each takes the engine some kilobytes.

Json text_part(const std::string& text) { return {{"type", "text"}, {"text", text}}; }

// Empty if the template refuses.
std::string try_render(const JinjaTemplate& jinja, Json variables, const Json& messages, const Json& tools) {
  variables["messages"] = messages;
  variables["tools"] = tools;
  variables["add_generation_prompt"] = true;
  try {
    return jinja.render(variables, {.max_steps = kProbeSteps});
  } catch (const std::runtime_error&) {
    return {};
  }
}

// The shortest chat in which a message of this role is usual.
Json chat_around(const std::string& role, const Json& content) {
  const Json user = {{"role", "user"}, {"content", "a"}};
  const Json message = {{"role", role}, {"content", content}};
  if (role == "user") return Json::array({message});
  if (role == "system") return Json::array({message, user});
  if (role == "assistant") return Json::array({user, message, user});
  Json chat = Json::parse(R"([{}, {"role": "assistant", "content": "", "tool_calls": [
      {"id": "a12345678", "type": "function", "function": {"name": "f", "arguments": {}}}]}])");
  chat[0] = user;
  chat.push_back(message);
  chat.back()["tool_call_id"] = "a12345678";
  return chat;
}

// Templates expect an object. Arguments that are no JSON stay text, so that a model's own mistake can be
// replayed.
Json arguments_of(const ToolCall& call) {
  if (call.arguments.empty()) return Json::object();
  try {
    return parse_ordered_json(call.arguments, "arguments");
  } catch (const RequestError&) {
    return call.arguments;
  }
}

void check_message(const ChatMessage& message, size_t index) {
  const auto refuse_it = [&](const char* complaint) {
    throw RequestError(ErrorCode::InvalidArgument, fmt::format("messages[{}]{}", index, complaint));
  };
  std::vector texts{&message.role, &message.content, &message.name, &message.tool_call_id,
                    &message.reasoning};
  for (const ToolCall& call : message.tool_calls)
    texts.insert(texts.end(), {&call.id, &call.name, &call.arguments});
  if (message.role.empty()) refuse_it(".role is empty");
  if (std::ranges::any_of(texts,
                          [](const std::string* text) { return utf8::valid_length(*text) < text->size(); }))
    refuse_it(" is not UTF-8");
}

Json message_for(const ChatMessage& message, const MessageStyle& style, ToolFormat format) {
  const std::string role = message.role == "developer" && !style.knows_developer ? "system" : message.role;
  Json result = {{"role", role}};
  if (!message.parts.empty() && style.roles_with_parts.contains(role)) {
    for (const std::string& part : message.parts) result["content"].push_back(text_part(part));
  } else if (style.roles_without_text.contains(role)) {
    result["content"] = Json::array({text_part(message.content)});
  } else if (message.has_content) {
    result["content"] = message.content;
  }
  if (!message.name.empty()) result["name"] = message.name;
  if (!message.tool_call_id.empty()) result["tool_call_id"] = fitting_call_id(message.tool_call_id, format);
  if (!message.reasoning.empty()) {
    for (const char* key : {"reasoning_content", "thinking"}) result[key] = message.reasoning;
  }
  for (const ToolCall& call : message.tool_calls) {
    Json entry;
    if (!call.id.empty()) entry["id"] = fitting_call_id(call.id, format);
    entry["type"] = "function";
    entry["function"] = {{"name", call.name}, {"arguments", arguments_of(call)}};
    result["tool_calls"].push_back(std::move(entry));
  }
  if (message.other_fields.empty()) return result;
  Json whole = parse_ordered_json(message.other_fields, "a message");
  whole.update(result);
  return whole;
}

}  // namespace

MessageStyle probe_style(const JinjaTemplate& jinja, const std::string& source, const Json& tokens) {
  const auto has = [](const std::string& text, const char* part) {
    return text.find(part) != std::string::npos;
  };
  MessageStyle style;
  style.knows_developer = has(source, "'developer'") || has(source, "\"developer\"");
  for (const char* role : {"user", "system", "assistant", "tool"}) {
    Json chat = chat_around(role, Json::array({text_part(kProbe)}));
    if (style.roles_without_text.contains("user")) {
      for (Json& message : chat) {
        if (message["content"].is_string()) message["content"] = Json::array({text_part("a")});
      }
    }
    // A template that takes only text prints the list, as Python or as JSON.
    const std::string text = try_render(jinja, tokens, chat, nullptr);
    if (!has(text, kProbe) || has(text, "'text': '") || has(text, R"("text": ")")) continue;
    style.roles_with_parts.insert(role);
    if (!has(try_render(jinja, tokens, chat_around(role, kProbe), nullptr), kProbe))
      style.roles_without_text.insert(role);
  }
  Json tools = Json::parse(R"([{"type": "function", "function": {"description": "d", "parameters": {
      "type": "object", "properties": {"x": {"type": "string", "description": "d"}}, "required": ["x"]}}}])");
  tools[0]["function"]["name"] = kProbe;
  style.shows_tools = has(try_render(jinja, tokens, chat_around("user", "a"), tools), kProbe);
  return style;
}

Json messages_for(const Chat& chat, const MessageStyle& style, ToolFormat format) {
  if (chat.empty())
    throw RequestError(ErrorCode::InvalidArgument, "messages is empty: a chat needs at least 1");
  if (chat.size() > kMaxMessages) {
    throw RequestError(ErrorCode::InvalidArgument,
                       fmt::format("the chat has {} messages; the limit is {}", chat.size(), kMaxMessages));
  }
  Json messages = Json::array();
  for (const ChatMessage& message : chat) {
    check_message(message, messages.size());
    messages.push_back(message_for(message, style, format));
  }
  return messages;
}

bool fill_missing_content(Json& messages) {
  bool filled = false;
  for (Json& message : messages) filled |= message.emplace("content", "").second;
  return filled;
}

Chat with_tools_as_text(const Chat& chat, const Json& tools, ToolFormat format) {
  Chat plain;
  if (!tools.empty()) {
    std::string text = "You can call these functions:\n";
    for (const Json& tool : tools) text += member(tool, "function").dump() + "\n";
    text += "\nTo call one, reply with exactly this and nothing else:\n" +
            calls_text({{.name = "FUNCTION_NAME", .arguments = R"({"ARGUMENT_NAME": "VALUE"})"}}, format);
    plain.push_back({"system", text});
  }
  bool after_result = false;
  for (const ChatMessage& message : chat) {
    const bool is_result = message.role == "tool";
    const std::string result = "<tool_response>\n" + message.content + "\n</tool_response>";
    if (&message == &chat.front() && !plain.empty() &&
        (message.role == "system" || message.role == "developer")) {
      plain[0].content = message.content + "\n\n" + plain[0].content;
    } else if (is_result && after_result) {
      plain.back().content += "\n" + result;
    } else if (is_result) {
      plain.push_back({"user", result});
    } else if (message.tool_calls.empty()) {
      plain.push_back(message);
    } else {
      const std::string before = message.content.empty() ? "" : message.content + "\n";
      plain.push_back({message.role, before + calls_text(message.tool_calls, format)});
    }
    after_result = is_result;
  }
  return plain;
}

}  // namespace gorgon
