#pragma once

#include <fmt/core.h>

#include <filesystem>

#include "core/io/json_file.h"

// The config.json of a drafter that --heads names.
namespace gorgon {

inline constexpr std::string_view kOtherModel = "this drafter was made for another model: this one needs";

// `heads` is a folder, or a file in it.
inline std::filesystem::path heads_config_file(const std::filesystem::path& heads) {
  if (heads.string().ends_with("config.json")) return heads;
  return (is_regular_file(heads) ? heads.parent_path() : heads) / "config.json";
}

inline void require_model_size(const JsonField& field, int needed) {
  if (const int64_t size = field.integer(1, INT32_MAX); size != needed)
    field.refuse(fmt::format("is {}, but {} {}", size, kOtherModel, needed));
}

}  // namespace gorgon
