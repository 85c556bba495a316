#include "launch/hub/settings.h"

#include <strings.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "core/errors.h"

namespace gorgon::hub {
namespace {

namespace fs = std::filesystem;

// People write "no timeout" as a huge number, which libcurl would refuse or overflow on.
constexpr double kLongestTimeoutSeconds = 3600;

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = environment(names);
  return std::ranges::any_of(std::initializer_list<const char*>{"1", "on", "yes", "true"},
                             [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; });
}

long seconds_of(const char* name) {
  const std::string text = environment({name}, "10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != 0 || std::isnan(seconds) || seconds <= 0) {
    throw InputError(std::string(name) + " must be a positive number of seconds, not '" + text + "'");
  }
  return static_cast<long>(std::ceil(std::min(seconds, kLongestTimeoutSeconds)));
}

fs::path path_of(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string text = environment(names, fallback.string());
  return text.starts_with("~/") ? fs::path(environment({"HOME"}, ".")) / text.substr(2) : fs::path(text);
}

std::string token_of(const fs::path& home) {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string token;
  std::istringstream(environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})) >> token;
  if (token.empty()) std::ifstream(path_of({"HF_TOKEN_PATH"}, home / "token")) >> token;
  return token;
}

}  // namespace

std::string environment(std::initializer_list<const char*> names, const std::string& fallback) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != 0) return value;
  }
  return fallback;
}

Settings Settings::from_environment() {
  const fs::path home = path_of({"HF_HOME"}, path_of({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::string endpoint = environment({"HF_ENDPOINT"}, "https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {.cache = path_of({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
          .endpoint = endpoint,
          .token = token_of(home),
          .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
          .show_progress = !is_on({"HF_HUB_DISABLE_PROGRESS_BARS"}),
          .metadata_timeout_seconds = seconds_of("HF_HUB_ETAG_TIMEOUT"),
          .download_timeout_seconds = seconds_of("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace gorgon::hub
