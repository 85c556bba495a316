#pragma once

#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/request/request.h"
#include "coordinator/text/calls/tool_format.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon {

// Whether the text ends by opening the assistant's turn.
enum class GenerationPrompt : bool { No, Yes };

// The arguments of Transformers' apply_chat_template().
struct ChatOptions {
  GenerationPrompt generation_prompt = GenerationPrompt::Yes;
  bool continue_final_message = false;
  std::string_view tools = {};      // A JSON list, or empty.
  std::string_view variables = {};  // A JSON object, or empty.
  std::stop_token abandoned = {};
};

// Lays out a chat as the model saw it in training. Immutable, so thread-safe; copies are cheap.
class ChatTemplate {
 public:
  // No template: every chat is refused, with a message that names --chat-template.
  ChatTemplate() = default;

  // `path` is what Tokenizer::load() took. `choice` is --chat-template: a Jinja file, Jinja text, or
  // the name of a built-in template. If that is empty, the model's own is used, and if the model has
  // none that parses, the result is empty(). `format` is --tool-format. Throws InputError.
  static ChatTemplate load(const std::filesystem::path& path, const Tokenizer& tokenizer,
                           const std::string& choice = {}, ToolFormat format = ToolFormat::Auto);

  bool empty() const { return impl_ == nullptr; }

  // Never Auto.
  ToolFormat tool_format() const;

  // Both throw RequestError if there is no template, or if it refuses the chat.
  std::string render(const Chat& chat, const ChatOptions& options) const;
  std::string render(const Chat& chat, GenerationPrompt generation_prompt = GenerationPrompt::Yes) const {
    return render(chat, ChatOptions{generation_prompt});
  }

  // Templates write their own special tokens. Even with AddSpecial::Yes, BOS is not doubled.
  std::vector<TokenId> encode(const Chat& chat, GenerationPrompt generation_prompt = GenerationPrompt::Yes,
                              AddSpecial add_special = AddSpecial::No) const;

  // The same for what render() gave, so that a caller can check its size first.
  std::vector<TokenId> encode_rendered(const std::string& text, AddSpecial add_special) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
  std::string absence_ = "the model has no chat template";
};

}  // namespace gorgon
