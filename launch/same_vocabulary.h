#pragma once

#include <filesystem>

namespace gorgon {

// A draft model whose ids mean other text would run, and have no draft accepted. Throws InputError.
void require_same_vocabulary(const std::filesystem::path& model, const std::filesystem::path& tokenizer,
                             const std::filesystem::path& draft_model);

}  // namespace gorgon
