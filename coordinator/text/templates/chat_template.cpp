#include "coordinator/text/templates/chat_template.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "coordinator/text/templates/jinja.h"
#include "coordinator/text/tokenizer/tokenizer_files.h"
#include "coordinator/text/utf8.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;

// The layout of Vicuna 1.1 and later, whose checkpoints come without a template.
constexpr const char* kVicuna = R"(
{{- bos_token }}
{%- if messages[0].role != 'system' %}
  {{- 'A chat between a curious user and an artificial intelligence assistant. ' }}
  {{- "The assistant gives helpful, detailed, and polite answers to the user's questions. " }}
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and loop.first %}
    {{- message.content + ' ' }}
  {%- elif message.role == 'user' %}
    {{- 'USER: ' + message.content + ' ' }}
  {%- elif message.role == 'assistant' %}
    {{- 'ASSISTANT: ' + message.content + eos_token }}
  {%- else %}
    {{- raise_exception('Vicuna takes a first system message, then user and assistant messages') }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'ASSISTANT:' }}{% endif %})";

struct Source {
  std::string name;  // For errors.
  std::string text;
};

// A config has one template, or a list of named ones.
std::string default_of(const JsonField& templates) {
  if (!templates.is_list()) return templates.text_or("");
  for (const JsonField& entry : templates.items()) {
    if (entry["name"].text() == "default") return entry["template"].text();
  }
  return {};
}

Source chosen_source(const std::string& choice) {
  if (choice == "vicuna") return {choice, kVicuna};
  const bool is_jinja = choice.find("{{") != std::string::npos || choice.find("{%") != std::string::npos;
  if (is_jinja) return {"--chat-template", choice};
  if (!choice.ends_with(".json")) return {choice, read_text_file(choice)};
  const JsonField templates = JsonField::read(choice)["chat_template"];
  if (!templates) templates.refuse("is missing");
  return {choice, default_of(templates)};
}

bool is_vicuna(const fs::path& folder) {
  fs::path model = weakly_canonical(absolute(folder));
  if (model.parent_path().filename() == "snapshots") model = model.parent_path().parent_path();
  std::string names = model.filename().string() + " " +
                      JsonField::read_if_present(folder / "config.json")["_name_or_path"].text_or("");
  std::ranges::transform(names, names.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return names.find("vicuna") != std::string::npos;
}

Source model_source(const fs::path& folder) {
  if (const fs::path file = folder / "chat_template.jinja"; exists(file)) {
    return {file.string(), read_text_file(file)};
  }
  for (const fs::path& file : {folder / "chat_template.json", folder / "tokenizer_config.json"}) {
    const std::string text = default_of(JsonField::read_if_present(file)["chat_template"]);
    if (!text.empty()) return {file.string(), text};
  }
  if (!is_vicuna(folder)) return {};
  log::info("the model has no chat template; going by its name, using the built-in one for Vicuna");
  return chosen_source("vicuna");
}

// minja follows its message with a quotation of the template for each level of nesting.
std::string first_line(std::string_view message) {
  return utf8::repair(std::string(message.substr(0, message.find(":\n"))));
}

JinjaTemplate parse(const std::string& source) {
  try {
    return JinjaTemplate(source);
  } catch (const std::exception& error) {
    throw InputError("the chat template does not parse: " + first_line(error.what()));
  }
}

}  // namespace

struct ChatTemplate::Impl {
  JinjaTemplate jinja;
  Tokenizer tokenizer;
  JinjaTemplate::Strings variables;
  bool built_in = false;
};

ChatTemplate::ChatTemplate(const std::string& source, const Tokenizer& tokenizer) {
  JinjaTemplate::Strings variables;
  if (const auto bos = tokenizer.bos()) variables["bos_token"] = tokenizer.token_text(*bos);
  if (const auto eos = tokenizer.eos()) variables["eos_token"] = tokenizer.token_text(*eos);
  impl_ = std::make_shared<Impl>(Impl{parse(source), tokenizer, variables, source == kVicuna});
}

ChatTemplate ChatTemplate::load(const fs::path& path, const Tokenizer& tokenizer, const std::string& choice) {
  const Source source = choice.empty() ? model_source(tokenizer_folder(path)) : chosen_source(choice);
  if (source.name.empty()) return {};
  if (source.text.empty()) throw InputError(source.name + ": the chat template is empty");
  try {
    return {source.text, tokenizer};
  } catch (const InputError& error) {
    if (!choice.empty()) throw InputError(fmt::format("{}: {}", source.name, error.what()));
    // Plain prompts still work, so this should not keep the model from loading.
    log::warn(fmt::format("{}: {}; chats need --chat-template", source.name, error.what()));
    return {};
  }
}

std::string ChatTemplate::render(const Chat& chat, GenerationPrompt generation_prompt) const {
  const auto refusal = [](const std::string& reason) {
    return RequestError(ErrorCode::InvalidArgument, reason);
  };
  if (empty())
    throw refusal("the model has no chat template: send a plain prompt, or start with --chat-template");
  if (chat.empty()) throw refusal("messages is empty: a chat needs at least 1");
  std::vector<JinjaTemplate::Strings> messages;
  for (const auto& [role, content] : chat) {
    if (role.empty()) throw refusal(fmt::format("messages[{}].role is empty", messages.size()));
    if (utf8::valid_length(role) < role.size() || utf8::valid_length(content) < content.size()) {
      throw refusal(fmt::format("messages[{}] is not UTF-8", messages.size()));
    }
    messages.push_back({{"role", role}, {"content", content}});
  }
  try {
    return impl_->jinja.render(messages, generation_prompt == GenerationPrompt::Yes, impl_->variables);
  } catch (const std::exception& error) {
    throw refusal("the chat template refuses these messages: " + first_line(error.what()));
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
