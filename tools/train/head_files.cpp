#include "tools/train/head_files.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/errors.h"
#include "core/io/file_lock.h"
#include "core/io/json_file.h"
#include "core/io/log.h"
#include "core/io/replace_file.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/safetensors.h"

namespace gorgon {
namespace {

constexpr const char* kPositionTensor = "position";
using PositionWords = std::array<int64_t, sizeof(TrainingPosition) / sizeof(int64_t)>;

// By their names in the checkpoint.
std::vector<std::pair<std::string, Matrix>> trained_matrices(const Learner& heads) {
  std::vector<std::pair<std::string, Matrix>> named;
  for (const auto& [name, parameter] : heads.parameters()) {
    named.insert(named.end(), {{name, parameter.value},
                               {name + ".mean", parameter.mean},
                               {name + ".mean_square", parameter.mean_square}});
  }
  return named;
}

}  // namespace

Diverged::Diverged(int64_t step)
    : std::runtime_error(fmt::format("training met a NaN or an infinity by step {}; any heads and checkpoint "
                                     "saved before are intact. Try a lower --learning-rate",
                                     step)) {}

HeadFolder::HeadFolder(std::filesystem::path folder, std::string base_model, ModelConfig config)
    : folder_(std::move(folder)), base_model_(std::move(base_model)), config_(std::move(config)) {}

void HeadFolder::prepare() {
  const JsonField config = JsonField::read_if_present(folder_ / "config.json");
  if (config && (!config["base_model_name_or_path"] || config["num_attention_heads"])) {
    throw InputError(
        fmt::format("--output: {} has a config.json that is not of heads, and would be "
                    "overwritten; give the heads a folder of their own",
                    folder_.string()));
  }
  const std::filesystem::path weights = find_checkpoint(folder_, CheckpointOf::Heads);
  if (is_directory(folder_) && !weights.empty() && !exists(checkpoint().parent_path())) {
    throw InputError(
        fmt::format("--output: {} is there already, with no run to resume; move it away, or give the new "
                    "heads a folder of their own",
                    weights.string()));
  }
  // One model may go by several names, so this is no error.
  if (const std::string model = config["base_model_name_or_path"].text_or(base_model_);
      model != base_model_) {
    log::warn(
        fmt::format("{} holds a run for {}, whose replies and checkpoint are used again; if {} is another "
                    "model, change --output",
                    folder_.string(), model, base_model_));
  }
  std::error_code failure;
  create_directories(checkpoint().parent_path(), failure);
  if (failure)
    throw InputError(fmt::format("--output: cannot make {}: {}", folder_.string(), failure.message()));

  const std::filesystem::path lock = checkpoint().parent_path() / "lock";
  std::FILE* file = std::fopen(lock.c_str(), "ae");
  if (file == nullptr) {
    throw InputError(
        fmt::format("--output: cannot write {}: {}", lock.string(), std::generic_category().message(errno)));
  }
  lock_.reset(file, std::fclose);
  if (!lock_for_one_writer(fileno(file), lock)) {
    throw InputError(
        fmt::format("another run is training in {}; give each its own --output", folder_.string()));
  }
}

void HeadFolder::save(const Learner& heads, const TrainingPosition& position, Backend& backend) const {
  const auto words = std::bit_cast<PositionWords>(position);
  std::vector<HostTensor> state{integer_tensor(kPositionTensor, words)};
  for (const auto& [name, matrix] : trained_matrices(heads)) {
    state.push_back(read_tensor(name, matrix, DType::F32, backend));
    if (!std::ranges::all_of(state.back().values, [](float value) { return std::isfinite(value); })) {
      throw Diverged(position.steps);
    }
  }
  write_safetensors(checkpoint(), state);
  state.clear();
  write_safetensors(folder_ / heads.file_name(), heads.tensors(config_.dtype));
  write_text_file(folder_ / "config.json", config_text(heads));
}

TrainingPosition HeadFolder::restore(Learner& heads, int64_t recipe, Backend& backend) const {
  const auto file = std::make_shared<const TensorFile>(checkpoint());
  const TensorTable tensors = read_safetensors(file);
  const auto stored = [&](const std::string& name, const Shape& shape) -> const StoredTensor& {
    if (!tensors.contains(name)) file->refuse(fmt::format("tensor {} is missing", name));
    tensors.at(name).require_shape(shape, "this run needs");
    return tensors.at(name);
  };
  PositionWords words{};
  std::ranges::copy(stored(kPositionTensor, {std::ssize(words)}).read_integers(), words.begin());
  const auto position = std::bit_cast<TrainingPosition>(words);
  if (position.recipe != recipe) {
    file->refuse("it is of a run with other data or settings; delete it to start over, or change --output");
  }
  for (const auto& [name, matrix] : trained_matrices(heads)) {
    write_matrix(backend, stored(name, {matrix.rows, matrix.cols}).read_floats(), matrix);
  }
  heads.refresh();
  return position;
}

std::string HeadFolder::config_text(const Learner& heads) const {
  Report config;
  config.add("base_model_name_or_path", base_model_);
  config.add("hidden_size", config_.hidden_size).add("vocab_size", config_.vocab_size);
  heads.describe(config);
  return nlohmann::ordered_json::parse(config.json()).dump(2) + '\n';
}

}  // namespace gorgon
