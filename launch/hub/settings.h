#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>

namespace gorgon::hub {

// The value of the first of these variables that is set and not empty.
std::string environment(std::initializer_list<const char*> names, const std::string& fallback = {});

// What the HF_* variables say, read as huggingface_hub reads them.
struct Settings {
  std::filesystem::path cache;
  std::string endpoint;
  std::string token;
  bool offline = false;
  bool show_progress = true;
  long metadata_timeout_seconds = 0;
  long download_timeout_seconds = 0;

  static Settings from_environment();  // Throws InputError.
};

}  // namespace gorgon::hub
