#include "core/io/replace_file.h"

#include <cerrno>
#include <fstream>
#include <system_error>

namespace gorgon {

void replace_file(const std::filesystem::path& file, const std::function<void(std::ostream&)>& write,
                  const std::string& suffix) {
  const std::filesystem::path partial = file.string() + suffix;
  std::ofstream stream(partial, std::ios::binary);
  if (stream) {
    write(stream);
    stream.close();
  }
  std::error_code cause;
  if (stream) {
    rename(partial, file, cause);
    if (!cause) return;
  } else {
    cause.assign(errno, std::generic_category());
  }
  std::error_code ignored;
  remove(partial, ignored);
  throw std::system_error(cause, "cannot write " + file.string());
}

void write_text_file(const std::filesystem::path& file, std::string_view text) {
  replace_file(file, [&](std::ostream& stream) { stream << text; });
}

}  // namespace gorgon
