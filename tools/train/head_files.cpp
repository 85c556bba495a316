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
#include "worker/drafters/medusa/medusa_layout.h"

namespace gorgon {
namespace {

constexpr const char* kPositionTensor = "position";
using PositionWords = std::array<int64_t, sizeof(TrainingPosition) / sizeof(int64_t)>;

HostTensor integer_tensor(std::string name, std::vector<int64_t> integers) {
  return {std::move(name), {std::ssize(integers)}, {}, {}, std::move(integers)};
}

// All that training changes, by its name in the checkpoint.
std::vector<std::pair<std::string, Matrix>> trained_matrices(const TrainedHeads& heads) {
  std::vector<std::pair<std::string, Matrix>> named;
  for (size_t index = 0; index < heads.blocks().size(); ++index) {
    const TrainedHeads::Block& block = heads.blocks()[index];
    for (const auto& [leaf, parameter] : {std::pair("weight", block.weight), {"bias", block.bias}}) {
      const std::string name = fmt::format("blocks.{}.{}", index, leaf);
      named.insert(named.end(), {{name, parameter.value},
                                 {name + ".mean", parameter.mean},
                                 {name + ".mean_square", parameter.mean_square}});
    }
  }
  return named;
}

std::vector<HostTensor> head_tensors(const TrainedHeads& heads, DType dtype, Backend& backend) {
  const HeadShape& shape = heads.shape();
  const int hidden = heads.hidden_size();
  MedusaLayout layout;
  layout.vllm_names = !shape.token_map.empty();
  std::vector<HostTensor> tensors;
  for (int index = 0; index < shape.blocks; ++index) {
    const TrainedHeads::Block& block = heads.blocks()[index];
    for (int head = 0; head < shape.heads; ++head) {
      const Range own{head * hidden, (head + 1) * hidden};
      tensors.push_back({layout.block_tensor(head, index, "weight"),
                         {hidden, hidden},
                         read_matrix(backend, block.weight.value.slice(own)),
                         dtype});
      tensors.push_back({layout.block_tensor(head, index, "bias"),
                         {hidden},
                         read_array(backend, block.bias.value.row<float>(0) + own.begin, hidden),
                         dtype});
    }
  }
  if (layout.vllm_names) {
    const Matrix& projection = heads.truncated_projection();
    tensors.push_back(
        {"lm_heads.0.weight", {projection.rows, hidden}, read_matrix(backend, projection), dtype});
    tensors.push_back(integer_tensor("token_map", {shape.token_map.begin(), shape.token_map.end()}));
  }
  return tensors;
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
        fmt::format("--output: {} has a config.json that is not of Medusa heads, and would be "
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

void HeadFolder::save(const TrainedHeads& heads, const TrainingPosition& position, Backend& backend) const {
  const auto words = std::bit_cast<PositionWords>(position);
  std::vector<HostTensor> state{integer_tensor(kPositionTensor, {words.begin(), words.end()})};
  for (const auto& [name, matrix] : trained_matrices(heads)) {
    state.push_back({name, {matrix.rows, matrix.cols}, read_matrix(backend, matrix), DType::F32});
    if (!std::ranges::all_of(state.back().values, [](float value) { return std::isfinite(value); })) {
      throw Diverged(position.steps);
    }
  }
  write_safetensors(checkpoint(), state);
  state.clear();
  write_safetensors(folder_ / "medusa_lm_head.safetensors", head_tensors(heads, config_.dtype, backend));
  write_text_file(folder_ / "config.json", config_text(heads.shape()));
}

TrainingPosition HeadFolder::restore(TrainedHeads& heads, int64_t recipe, Backend& backend) const {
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

std::string HeadFolder::config_text(const HeadShape& shape) const {
  nlohmann::ordered_json config{{"base_model_name_or_path", base_model_},
                                {"hidden_size", config_.hidden_size},
                                {"vocab_size", config_.vocab_size}};
  if (shape.token_map.empty()) {
    config.update({{"medusa_num_heads", shape.heads}, {"medusa_num_layers", shape.blocks}, {"version", "2"}});
  } else {
    config.update({{"model_type", "medusa"},
                   {"num_heads", shape.heads},
                   {"num_hidden_layers", shape.blocks},
                   {"truncated_vocab_size", shape.token_map.size()},
                   {"original_lm_head", true},
                   {"medusa_fc_bias", true}});
  }
  return config.dump(2) + '\n';
}

}  // namespace gorgon
