#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

// A file is written under another name and then renamed, so that a failure leaves the old one whole.
// Errors are std::system_errors that name the file.
namespace gorgon {

// Processes that may write one file at once need different suffixes for the other name.
void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write,
                  const std::string& suffix = ".partial");

void write_text_file(const std::filesystem::path& file, std::string_view text);

}  // namespace gorgon
