#include "launch/hub/listing.h"

#include <fnmatch.h>

#include <algorithm>

namespace gorgon::hub {
namespace {

using Patterns = std::vector<const char*>;

// Of the alternatives, only the first that the repository has is fetched.
struct Need {
  Files from;
  std::vector<Patterns> alternatives;
};

std::vector<Need> needs() {
  return {
      {Files::Config, {{"config.json", "generation_config.json", "hf_quant_config.json"}}},
      {Files::Tokenizer, {{"tokenizer.json"}, {"tokenizer.model"}}},
      {Files::Tokenizer,
       {{"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
         "chat_template.json"}}},
      {Files::All,
       {{"model*.safetensors", "model.safetensors.index.json"},
        {"pytorch_model*.bin", "pytorch_model.bin.index.json"}}},
      {Files::All, {{"medusa*.safetensors"}, {"medusa*.pt"}}},
      {Files::All, {{"medusa*.json"}}},
  };
}

bool matches(const std::string& name, const Patterns& patterns) {
  return std::ranges::any_of(
      patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), FNM_PATHNAME) == 0; });
}

RemoteFile read_entry(const JsonField& entry) {
  const JsonField hash = entry["lfs"]["oid"].otherwise(entry["oid"]);
  RemoteFile file{entry["path"].text(), hash.text(), entry["size"].integer(0, INT64_MAX >> 16)};
  // The hub hides the hashes of a gated repository behind asterisks.
  if (file.hash.starts_with('*')) return {file.name, "", file.size};
  if (!is_hex(file.hash, kSha1Digits) && !is_hex(file.hash, kSha256Digits)) hash.refuse("is not a hash");
  return file;
}

}  // namespace

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::vector<RemoteFile> select_files(const JsonField& listing, Files files) {
  std::vector<RemoteFile> selected;
  for (const Need& need : needs()) {
    if (need.from > files) continue;
    const size_t before = selected.size();
    for (const Patterns& patterns : need.alternatives) {
      for (const JsonField& entry : listing.items()) {
        if (entry["type"].text() == "file" && matches(entry["path"].text(), patterns)) {
          selected.push_back(read_entry(entry));
        }
      }
      if (selected.size() > before) break;
    }
  }
  return selected;
}

}  // namespace gorgon::hub
