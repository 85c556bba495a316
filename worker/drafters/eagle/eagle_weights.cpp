#include "worker/drafters/eagle/eagle_weights.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/errors.h"
#include "core/io/json_file.h"
#include "worker/checkpoint/checkpoint_source.h"
#include "worker/drafters/heads_config.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;

constexpr int kUsualDraftVocab = 32000;
constexpr int kFeatureUnit = 16;
constexpr const char* kEmbedding = "embed_tokens.weight";
constexpr const char* kLmHead = "lm_head.weight";
constexpr const char* kTapList = "eagle_aux_hidden_state_layer_ids";

struct EagleLayout {
  ModelConfig config;
  std::array<int, EagleWeights::kTaps> tapped_layers{};
  int draft_vocab_size = 0;
  std::string layer_prefix = "midlayer.";
  bool own_embedding = false;
  bool own_lm_head = true;
};

EagleLayout usual_layout(const ModelConfig& model) {
  const int layers = model.layer_count;
  EagleLayout layout{model, {2, layers / 2, layers - 3}, std::min(model.vocab_size, kUsualDraftVocab)};
  for (int& layer : layout.tapped_layers) layer = std::clamp(layer, 0, layers - 1);
  layout.config.layer_count = 1;
  return layout;
}

// The list names layers whose outputs are tapped.
void read_tapped_layers(const JsonField& list, const ModelConfig& model, EagleLayout& layout) {
  const std::vector<JsonField> items = list.items();
  if (items.empty()) return;
  if (items.size() != EagleWeights::kTaps) list.refuse("must name three layers");
  std::ranges::transform(items, layout.tapped_layers.begin(), [&](const JsonField& item) {
    const auto layer = static_cast<int>(item.integer(0, INT32_MAX - 1)) + 1;
    if (layer >= model.layer_count)
      item.refuse(fmt::format("is {}, but {} one below {}", layer - 1, kOtherModel, model.layer_count - 1));
    return layer;
  });
  std::ranges::sort(layout.tapped_layers);
}

EagleLayout declared_layout(const fs::path& heads, const ModelConfig& model) {
  const JsonField json = JsonField::read(heads_config_file(heads));
  if (json["transformer_layer_config"]) json.refuse("is in the speculators format, which is not supported");
  if (!json["draft_vocab_size"]) json.refuse("describes no EAGLE-3 drafter: it has no draft_vocab_size");
  if (const JsonField flag = json["norm_before_residual"]; flag.boolean_or(false))
    flag.refuse("is true, which is not supported");
  if (const JsonField list = json[kTapList])
    list.refuse("may count layers' inputs or their outputs here; list outputs, under eagle_config");
  EagleLayout layout = usual_layout(model);
  layout.config = read_model_config(heads_config_file(heads));
  if (layout.config.layer_count != 1) json["num_hidden_layers"].refuse("must be 1 in an EAGLE-3 drafter");
  require_model_size(json["target_hidden_size"].otherwise(json["hidden_size"]), model.hidden_size);
  require_model_size(json["vocab_size"], model.vocab_size);
  layout.draft_vocab_size = static_cast<int>(json["draft_vocab_size"].integer(1, model.vocab_size));
  layout.own_embedding = layout.config.hidden_size != model.hidden_size;
  read_tapped_layers(json["eagle_config"][kTapList], model, layout);
  return layout;
}

// A drafter as wide as its model may leave out the tables that they share.
void note_tensors(const Checkpoint& checkpoint, const ModelConfig& model, EagleLayout& layout) {
  if (checkpoint.find("layers.0.hidden_norm.weight") != nullptr) layout.layer_prefix = "layers.0.";
  layout.own_lm_head = layout.own_embedding || layout.draft_vocab_size != model.vocab_size ||
                       checkpoint.find(kLmHead) != nullptr;
  layout.own_embedding |= checkpoint.find(kEmbedding) != nullptr;
}

void require_runnable(const EagleLayout& layout, int ranks, bool gpu) {
  const ModelConfig& config = layout.config;
  const int most = std::min(most_ranks(config), ceil_div(layout.draft_vocab_size, kVocabUnit));
  if (ranks > most)
    throw InputError(fmt::format("this EAGLE-3 drafter runs on at most {} ranks, not on {}", most, ranks));
  if (gpu ? config.head_dim != 64 && config.head_dim != 128 : config.head_dim % 4 != 0) {
    throw InputError(fmt::format("the EAGLE-3 drafter's head_dim is {}, but must be {}", config.head_dim,
                                 gpu ? "64 or 128 on a GPU" : "a multiple of 4"));
  }
}

EagleWeights gather_eagle(WeightSource& source, const EagleLayout& layout, const Model& model, bool gpu) {
  const int rank = model.shard().rank;
  const int ranks = model.shard().ranks;
  require_runnable(layout, ranks, gpu);
  const int hidden = layout.config.hidden_size;
  const auto rows_of = [&](MatrixKind kind, const TensorPart& part, int cols) {
    return source.matrix({kind, {part}, cols, {0, cols}});
  };

  EagleWeights weights;
  weights.config = layout.config;
  weights.shard = shard_of(layout.config, rank, ranks);
  weights.tapped_layers = layout.tapped_layers;
  weights.draft_vocab_size = layout.draft_vocab_size;
  weights.feature_columns = split_range(hidden, kFeatureUnit, ranks, rank);
  // Its input is not normed, and has outliers that would swamp a row of FP8.
  if (weights.feature_columns.size() > 0) {
    weights.fc = rows_of(MatrixKind::Table, {"fc.weight", hidden, weights.feature_columns},
                         EagleWeights::kTaps * model.config().hidden_size);
  }
  weights.embedding = model.embedding();
  if (layout.own_embedding) {
    weights.embedding =
        rows_of(MatrixKind::Table, {kEmbedding, layout.config.vocab_size, weights.shard.vocab}, hidden);
  }
  weights.hidden_norm = gather_norm(source, layout.layer_prefix + "hidden_norm.weight", hidden);
  weights.layer = gather_layer(source, layout.config, weights.shard, layout.layer_prefix, 2 * hidden);
  weights.final_norm = gather_norm(source, "norm.weight", hidden);
  const Range vocab = split_range(layout.draft_vocab_size, kVocabUnit, ranks, rank);
  weights.lm_head = layout.own_lm_head
                        ? rows_of(MatrixKind::Linear, {kLmHead, layout.draft_vocab_size, vocab}, hidden)
                        : model.lm_head();
  return weights;
}

// The file holds each draft token's distance to its real id.
std::vector<TokenId> read_real_ids(const StoredTensor& distances, int draft_vocab_size, int vocab_size) {
  distances.require_shape({draft_vocab_size}, "draft_vocab_size implies");
  std::vector<TokenId> tokens;
  for (const int64_t distance : distances.read_integers()) {
    const int64_t index = std::ssize(tokens);
    if (distance < -index || distance >= vocab_size - index)
      distances.refuse(fmt::format("maps draft token {} outside the model's {} tokens", index, vocab_size));
    tokens.push_back(static_cast<TokenId>(index + distance));
  }
  return tokens;
}

}  // namespace

bool describes_eagle3(const fs::path& heads) {
  return static_cast<bool>(JsonField::read_if_present(heads_config_file(heads))["draft_vocab_size"]);
}

EagleWeights load_eagle_weights(const fs::path& heads, const Model& model, Arena& arena) {
  const int vocab_size = model.config().vocab_size;
  EagleLayout layout = declared_layout(heads, model.config());
  const Checkpoint checkpoint(heads, CheckpointOf::Model);
  note_tensors(checkpoint, model.config(), layout);
  CheckpointSource source(checkpoint, {model.precision().weights, model.precision().quantize}, arena);
  EagleWeights weights = gather_eagle(source, layout, model, arena.backend().is_gpu());
  if (layout.draft_vocab_size < vocab_size)
    weights.token_map =
        arena.copy_of(read_real_ids(checkpoint.at("d2t"), layout.draft_vocab_size, vocab_size));
  if (model.shard().rank == 0) source.warn_of_unused("");
  source.fill_matrices("Loading the EAGLE-3 drafter");
  return weights;
}

EagleWeights random_eagle_weights(const fs::path& heads, const Model& model, Arena& arena) {
  EagleLayout layout = heads.empty() ? usual_layout(model.config()) : declared_layout(heads, model.config());
  if (!heads.empty() && !find_checkpoint(heads, CheckpointOf::Model).empty())
    note_tensors(Checkpoint(heads, CheckpointOf::Model), model.config(), layout);
  RandomSource source({model.precision().weights, model.precision().quantize}, arena);
  return gather_eagle(source, layout, model, arena.backend().is_gpu());
}

}  // namespace gorgon
