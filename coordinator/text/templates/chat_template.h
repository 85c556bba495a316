#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "coordinator/request/request.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon {

// Whether the text ends by opening the assistant's turn.
enum class GenerationPrompt : bool { No, Yes };

// Lays out a chat as the model saw it in training. Immutable, so thread-safe; copies are cheap.
class ChatTemplate {
 public:
  // No template: every chat is refused with a message that names --chat-template.
  ChatTemplate() = default;

  // `path` is what Tokenizer::load() took. `choice` is --chat-template: a Jinja file, Jinja text, or
  // the name of a built-in template. If that is empty, the model's own is used, and if the model has
  // none, the result is empty(). Throws InputError.
  static ChatTemplate load(const std::filesystem::path& path, const Tokenizer& tokenizer,
                           const std::string& choice = {});

  // From Jinja text. Throws InputError.
  ChatTemplate(const std::string& source, const Tokenizer& tokenizer);

  bool empty() const { return impl_ == nullptr; }

  // Both throw RequestError if there is no template, or if it refuses the chat.
  std::string render(const Chat& chat, GenerationPrompt generation_prompt = GenerationPrompt::Yes) const;

  // Templates write their own special tokens. Even with AddSpecial::Yes, BOS is not doubled.
  std::vector<TokenId> encode(const Chat& chat, GenerationPrompt generation_prompt = GenerationPrompt::Yes,
                              AddSpecial add_special = AddSpecial::No) const;

  // The same for what render() gave, so that a caller can check its size first.
  std::vector<TokenId> encode_rendered(const std::string& text, AddSpecial add_special) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace gorgon
