#pragma once

#include <filesystem>
#include <string>

namespace gorgon {

// Exists while the server takes requests, and is never seen half written. With no path it does nothing.
class ReadyFile {
 public:
  ~ReadyFile() { withdraw(); }

  // Throws InputError now if publish() would, and removes what an earlier server left.
  void claim(const std::filesystem::path& path);
  void publish(const std::string& text) const;
  void withdraw();

 private:
  std::filesystem::path path_;
};

}  // namespace gorgon
