#include "worker/checkpoint/checkpoint.h"

#include <fmt/format.h>

#include "core/errors.h"
#include "core/io/json_file.h"
#include "worker/checkpoint/pytorch_file.h"
#include "worker/checkpoint/safetensors.h"

namespace gorgon {
namespace {

// In order of preference.
std::vector<std::string_view> file_names(CheckpointOf contents) {
  std::vector<std::string_view> names = {"model.safetensors", "model.safetensors.index.json",
                                         "pytorch_model.bin", "pytorch_model.bin.index.json"};
  if (contents == CheckpointOf::Heads)
    names.insert(names.begin(), {"medusa_lm_head.safetensors", "medusa_lm_head.pt"});
  return names;
}

TensorTable read_one_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const TensorFile>(path);
  if (file->size() >= kLfsPointer.size() && file->read(0, kLfsPointer.size(), "its start") == kLfsPointer) {
    file->refuse("this is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  return path.extension() == ".safetensors" ? read_safetensors(file) : read_pytorch_file(file);
}

TensorTable read_shards(const std::filesystem::path& index) {
  const JsonField weight_map = JsonField::read(index)["weight_map"];
  if (!weight_map) weight_map.refuse("is missing");
  std::map<std::string, std::vector<std::string>> shards;
  for (const std::string& name : weight_map.keys()) shards[weight_map[name].text()].push_back(name);

  TensorTable tensors;
  for (const auto& [shard, names] : shards) {
    const std::filesystem::path path = index.parent_path() / shard;
    const std::string listed_by = index.filename();
    if (shard.starts_with('/') || shard.find("../") != std::string::npos) {
      weight_map[names.front()].refuse("names a file outside the model's folder");
    }
    if (!exists(path))
      throw InputError(
          fmt::format("{}: this shard is missing, though {} lists it", path.string(), listed_by));
    TensorTable found = read_one_file(path);
    for (const std::string& name : names) {
      if (!found.contains(name)) {
        throw InputError(
            fmt::format("{}: tensor {} is missing, though {} lists it here", path.string(), name, listed_by));
      }
      tensors.insert_or_assign(name, found.at(name));
    }
    tensors.merge(found);  // Transformers loads unlisted tensors too.
  }
  return tensors;
}

}  // namespace

std::filesystem::path find_checkpoint(const std::filesystem::path& place, CheckpointOf contents) {
  const bool is_config = place.string().ends_with("config.json");
  if (!is_config && is_regular_file(place)) return place;
  for (const std::string_view name : file_names(contents)) {
    std::filesystem::path file = (is_config ? place.parent_path() : place) / name;
    if (exists(symlink_status(file))) return file;
  }
  return {};
}

Checkpoint::Checkpoint(const std::filesystem::path& place, CheckpointOf contents)
    : file_(find_checkpoint(place, contents)) {
  if (!exists(place)) throw InputError(fmt::format("{}: no such file or folder", place.string()));
  if (file_.empty()) {
    throw InputError(fmt::format("{}: no weights are here; looked for {}", place.string(),
                                 fmt::join(file_names(contents), ", ")));
  }
  tensors_ = file_.extension() == ".json" ? read_shards(file_) : read_one_file(file_);
}

const StoredTensor* Checkpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const StoredTensor& Checkpoint::at(const std::string& name) const {
  const StoredTensor* tensor = find(name);
  if (tensor == nullptr) refuse(fmt::format("tensor {} is missing", name));
  return *tensor;
}

void Checkpoint::refuse(std::string_view cause) const {
  throw InputError(fmt::format("{}: {}", file_.string(), cause));
}

}  // namespace gorgon
