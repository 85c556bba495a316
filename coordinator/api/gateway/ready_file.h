#pragma once

#include <filesystem>
#include <string>

namespace gorgon {

// Exists while the server takes requests, and is never seen half written. With no path it does nothing.
// The server holds a lock on it, so one that can be locked was left by a server that was killed.
class ReadyFile {
 public:
  ~ReadyFile() { withdraw(); }

  // Throws InputError now if publish() would, and removes what an earlier server left.
  void claim(const std::filesystem::path& path);
  void publish(const std::string& text);
  void withdraw();

 private:
  std::filesystem::path path_;
  int locked_ = -1;
};

}  // namespace gorgon
