#pragma once

#include <set>
#include <string>

#include "coordinator/request/request.h"
#include "coordinator/text/calls/tool_format.h"
#include "coordinator/text/templates/jinja.h"

// From a chat to the messages that a template gets.
namespace gorgon {

// What a template can take.
struct MessageStyle {
  std::set<std::string> roles_with_parts;    // Their content may be a list of parts.
  std::set<std::string> roles_without_text;  // Their content must be.
  bool knows_developer = false;
  bool shows_tools = false;
};

// Finds out by rendering small chats. `tokens` are the variables that every render has.
MessageStyle probe_style(const JinjaTemplate& jinja, const std::string& source, const OrderedJson& tokens);

// Throws RequestError.
OrderedJson messages_for(const Chat& chat, const MessageStyle& style, ToolFormat format);

// Gives an empty content to each message that has none. False if all had one.
bool fill_missing_content(OrderedJson& messages);

// For a template that knows nothing of tools: they, their calls and their results become plain text.
Chat with_tools_as_text(const Chat& chat, const OrderedJson& tools, ToolFormat format);

}  // namespace gorgon
