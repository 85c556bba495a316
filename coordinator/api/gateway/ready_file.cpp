#include "coordinator/api/gateway/ready_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <unistd.h>

#include <ostream>
#include <utility>

#include "core/errors.h"
#include "core/io/replace_file.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;

void write_or_refuse(const fs::path& file, const std::string& text, const fs::path& ready_file) try {
  replace_file(
      file, [&](std::ostream& stream) { stream << text; }, fmt::format(".{}.tmp", getpid()));
} catch (const std::system_error& error) {
  throw InputError(
      fmt::format("--ready-file: cannot write {}: {}", ready_file.string(), error.code().message()));
}

fs::path draft_of(const fs::path& file) { return fmt::format("{}.{}", file.string(), getpid()); }

}  // namespace

void ReadyFile::claim(const fs::path& path) {
  if (path.empty()) return;
  std::error_code unknown;  // The trial names the cause.
  if (fs::exists(path, unknown) && !fs::is_regular_file(path, unknown)) {
    throw InputError(fmt::format("--ready-file: {} is not a regular file", path.string()));
  }
  path_ = path;
  const fs::path trial = draft_of(path_);
  write_or_refuse(trial, "", path_);
  fs::remove(trial);
  fs::remove(path_);
}

void ReadyFile::publish(const std::string& text) {
  if (path_.empty()) return;
  // Locked before it gets its name, so that it never looks stale.
  const fs::path draft = draft_of(path_);
  write_or_refuse(draft, text, path_);
  locked_ = open(draft.c_str(), O_RDWR | O_CLOEXEC);
  flock(locked_, LOCK_EX | LOCK_NB);
  fs::rename(draft, path_);
}

void ReadyFile::withdraw() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove(std::exchange(path_, {}), ignored);
  if (locked_ >= 0) close(std::exchange(locked_, -1));
}

}  // namespace gorgon
