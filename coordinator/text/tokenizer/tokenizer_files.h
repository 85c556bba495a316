#pragma once

#include <filesystem>

#include "coordinator/text/tokenizer/tokenizer_data.h"

namespace gorgon {

// `path` is a folder, or a tokenizer file in one.
std::filesystem::path tokenizer_folder(const std::filesystem::path& path);

// The folder's tokenizer.json, else its tokenizer.model, else an empty path.
std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder);

// The tokenizer file, amended by the configs beside it. Throws InputError.
TokenizerData read_tokenizer_files(const std::filesystem::path& path);

}  // namespace gorgon
