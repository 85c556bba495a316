#pragma once

#include <filesystem>
#include <string>

// Models by name, through the same cache as Hugging Face's own tools.
namespace gorgon::hub {

// Which of a repository's files are needed.
enum class Files {
  Config,     // config.json and its companions.
  Tokenizer,  // Those, the tokenizer and the chat template.
  All,        // Those, and the weights of a model or of heads, in one format.
};

// A local folder or file is returned as it is. ORG/NAME or ORG/NAME@REVISION gives its folder in the
// cache, after downloading what is missing. Any number of processes may call it at once: one
// downloads while the others wait. Throws InputError for a name that leads nowhere.
std::filesystem::path resolve(const std::string& name, Files files = Files::All);

}  // namespace gorgon::hub
