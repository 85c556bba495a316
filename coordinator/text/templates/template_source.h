#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace gorgon {

struct TemplateSource {
  std::string name = {};  // For errors. Empty if the model has no template.
  std::string text = {};
  std::string tool_text = {};  // A second template, for chats with tools.
  bool built_in = false;
};

// The one that --chat-template names, else the model's. Throws InputError.
TemplateSource find_template(const std::filesystem::path& folder, const std::string& choice);

// pad_token, unk_token and the like, from the tokenizer's configs.
std::map<std::string, std::string> named_tokens(const std::filesystem::path& folder);

}  // namespace gorgon
