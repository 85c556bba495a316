#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/json_file.h"
#include "launch/hub/hub.h"

namespace gorgon::hub {

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

bool is_hex(std::string_view text, size_t digits);

struct RemoteFile {
  std::string name;
  std::string hash;  // The SHA-256 of a large file, else git's SHA-1. It names the file's blob.
  // The hash is empty where the hub hides it, as it does for a gated repository without a token.
  int64_t size = 0;
};

// From the hub's listing of a repository's top level, the files that we would read.
std::vector<RemoteFile> select_files(const JsonField& listing, Files files);

}  // namespace gorgon::hub
