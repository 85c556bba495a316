#include "coordinator/text/templates/chat_template.h"

#include <fmt/core.h>

#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>

#include "coordinator/text/templates/chat_messages.h"
#include "coordinator/text/templates/template_source.h"
#include "coordinator/text/tokenizer/tokenizer_files.h"
#include "coordinator/text/utf8.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

// Marks where the final message ends, in what the template makes of it.
constexpr std::string_view kEndMark = "GORGON_FINAL_MESSAGE_END";

[[noreturn]] void refuse_chat(const std::string& reason) {
  throw RequestError(ErrorCode::InvalidArgument, reason);
}

struct Layout {
  JinjaTemplate jinja;
  MessageStyle style;

  Layout(const std::string& source, const OrderedJson& tokens)
      : jinja(source), style(probe_style(jinja, source, tokens)) {}
};

void mark_end(OrderedJson& message) {
  OrderedJson& content = message["content"];
  OrderedJson& text = content.is_array() && !content.empty() ? content.back()["text"] : content;
  if (!text.is_string()) refuse_chat("continue_final_message needs a final message with content");
  text = fmt::format("{}{} ", text.get<std::string>(), kEndMark);
}

// A template that trims the message has trimmed the mark's space, and would have trimmed the text's own.
std::string cut_at_end(std::string text) {
  const size_t end = text.rfind(kEndMark);
  if (end == std::string::npos)
    refuse_chat("continue_final_message: the chat template drops the final message");
  const bool trims = text[end + kEndMark.size()] != ' ';
  text.resize(end);
  return trims ? std::string(utf8::trim_end(text)) : text;
}

void add_variables(std::string_view text, OrderedJson& variables) {
  if (text.empty()) return;
  const OrderedJson given = parse_ordered_json(text, "chat_template_kwargs");
  if (!given.is_object()) refuse_chat("chat_template_kwargs must be an object");
  for (const char* name : {"messages", "tools", "add_generation_prompt"}) {
    if (given.contains(name))
      refuse_chat(fmt::format("chat_template_kwargs may not set {}, a field of its own", name));
  }
  variables.update(given);
}

}  // namespace

struct ChatTemplate::Impl {
  Tokenizer tokenizer;
  OrderedJson tokens = OrderedJson::object();
  std::optional<Layout> plain;
  std::optional<Layout> with_tools;
  bool built_in = false;
  ToolFormat format = ToolFormat::Hermes;
  bool describes_tools = false;  // In the template's stead.
  std::string tool_warning;
  mutable std::once_flag warned;

  Impl(const TemplateSource& source, Tokenizer model_tokenizer, const std::filesystem::path& folder,
       ToolFormat chosen)
      : tokenizer(std::move(model_tokenizer)), built_in(source.built_in) {
    for (const auto& [name, text] : named_tokens(folder)) tokens[name] = text;
    if (const auto bos = tokenizer.bos()) tokens["bos_token"] = tokenizer.token_text(*bos);
    if (const auto eos = tokenizer.eos()) tokens["eos_token"] = tokenizer.token_text(*eos);
    plain.emplace(source.text, tokens);
    if (!source.tool_text.empty()) with_tools.emplace(source.tool_text, tokens);

    const bool shows_tools = (with_tools ? with_tools : plain).value().style.shows_tools;
    const ToolFormat detected = detect_tool_format(source.text + source.tool_text);
    if (chosen != ToolFormat::Auto || detected != ToolFormat::Auto)
      format = chosen != ToolFormat::Auto ? chosen : detected;
    describes_tools = chosen != ToolFormat::Auto && !shows_tools;
    if (chosen != ToolFormat::Auto) return;
    if (!shows_tools) {
      tool_warning =
          "the chat template leaves tools out, so only forced calls work; --tool-format hermes describes "
          "them";
    } else if (detected == ToolFormat::Auto) {
      tool_warning = "the chat template's tool calls have an unknown format, so only forced calls work";
    }
  }
};

ChatTemplate ChatTemplate::load(const std::filesystem::path& path, const Tokenizer& tokenizer,
                                const std::string& choice, ToolFormat format) {
  const TemplateSource source = find_template(tokenizer_folder(path), choice);
  ChatTemplate result;
  if (source.name.empty()) return result;
  if (source.text.empty()) throw InputError(source.name + ": the chat template is empty");
  try {
    result.impl_ = std::make_shared<Impl>(source, tokenizer, tokenizer_folder(path), format);
  } catch (const InputError&) {
    throw;
  } catch (const std::runtime_error& error) {
    result.absence_ = fmt::format("the chat template does not parse ({})", error.what());
    if (!choice.empty()) throw InputError(fmt::format("{}: {}", source.name, result.absence_));
    // Plain prompts still work, so this should not keep the model from loading.
    log::warn(fmt::format("{}: {}; chats need --chat-template", source.name, result.absence_));
  }
  return result;
}

ToolFormat ChatTemplate::tool_format() const { return empty() ? ToolFormat::Hermes : impl_->format; }

std::string ChatTemplate::render(const Chat& chat, const ChatOptions& options) const {
  if (empty()) refuse_chat(absence_ + ": send a plain prompt, or start with --chat-template");
  const OrderedJson tools =
      options.tools.empty() ? OrderedJson() : parse_ordered_json(options.tools, "tools");
  if (!tools.empty() && !impl_->tool_warning.empty())
    std::call_once(impl_->warned, [&] { log::warn(impl_->tool_warning); });
  const Layout& layout = (!tools.empty() && impl_->with_tools ? impl_->with_tools : impl_->plain).value();

  OrderedJson variables = impl_->tokens;
  variables["documents"] = nullptr;
  add_variables(options.variables, variables);
  variables["tools"] = tools.empty() ? OrderedJson() : tools;
  variables["add_generation_prompt"] = options.generation_prompt == GenerationPrompt::Yes;
  OrderedJson& messages = variables["messages"] =
      messages_for(impl_->describes_tools ? with_tools_as_text(chat, tools, impl_->format) : chat,
                   layout.style, impl_->format);
  if (options.continue_final_message) mark_end(messages.back());
  for (;;) {
    try {
      std::string text = layout.jinja.render(variables, {.abandoned = options.abandoned});
      return options.continue_final_message ? cut_at_end(std::move(text)) : text;
    } catch (const RequestError&) {
      throw;
    } catch (const std::runtime_error& error) {
      if (options.abandoned.stop_requested()) throw RequestError(ErrorCode::Cancelled, error.what());
      // Transformers leaves a null content out, which many templates do not expect.
      if (!fill_missing_content(messages))
        refuse_chat(fmt::format("the chat template refuses these messages: {}", error.what()));
    }
  }
}

std::vector<TokenId> ChatTemplate::encode(const Chat& chat, GenerationPrompt generation_prompt,
                                          AddSpecial add_special) const {
  return encode_rendered(render(chat, generation_prompt), add_special);
}

std::vector<TokenId> ChatTemplate::encode_rendered(const std::string& text, AddSpecial add_special) const {
  const Tokenizer& tokenizer = impl_->tokenizer;
  const std::optional<TokenId> bos = tokenizer.bos();
  if (!impl_->built_in || !bos) return tokenizer.encode(text, add_special);
  // Vicuna's BOS was no part of its text. Only a legacy tokenizer gives the word after one its leading space.
  std::vector<TokenId> tokens = tokenizer.encode(text.substr(tokenizer.token_text(*bos).size()), add_special);
  if (tokens.empty() || tokens.front() != *bos) tokens.insert(tokens.begin(), *bos);
  return tokens;
}

}  // namespace gorgon
