#include "worker/drafters/recurrent/recurrent_heads.h"

#include "core/errors.h"
#include "worker/checkpoint/checkpoint_source.h"
#include "worker/drafters/heads_config.h"
#include "worker/drafters/recurrent/gated_drafter.h"
#include "worker/drafters/recurrent/redrafter.h"
#include "worker/drafters/token_map.h"

namespace gorgon {
namespace {

// Apple's own configs name their type; converted ones may not.
bool describes_redrafter(const JsonField& config) { return config["exit_dim"] && config["num_draft_layers"]; }

bool describes_gated_heads(const JsonField& config) {
  return config["model_type"].is_text() && config["model_type"].text() == GatedShape::kModelType;
}

JsonField read_config(const std::filesystem::path& heads, const ModelConfig& model) {
  JsonField config = JsonField::read(heads_config_file(heads));
  if (!describes_gated_heads(config) && !describes_redrafter(config))
    config.refuse("describes no recurrent heads; `gorgon train-heads --drafter recurrent` makes some");
  require_model_size(config["hidden_size"], model.hidden_size);
  require_model_size(config["vocab_size"], model.vocab_size);
  return config;
}

std::unique_ptr<Drafter> make_random(const JsonField& config, const DrafterSetup& setup) {
  const ModelConfig& model = setup.model.config();
  RandomSource source({setup.model.precision().weights}, setup.weights);
  if (describes_redrafter(config))
    return std::make_unique<ReDrafter>(gather_redrafter(source, config, nullptr, setup.model), setup);
  const GatedShape shape = config ? read_gated_shape(config, model) : GatedShape::usual(model);
  return std::make_unique<GatedDrafter>(gather_gated_weights(source, shape, setup.model), setup);
}

std::unique_ptr<Drafter> load(const JsonField& config, const DrafterSetup& setup) {
  const Checkpoint checkpoint(setup.options.heads, CheckpointOf::Model);
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (name.ends_with(".weight") && tensor.dtype() == DType::FP8)
      tensor.refuse("is FP8, but recurrent heads must have 16 or 32 bits");
  }
  CheckpointSource source(checkpoint, {setup.model.precision().weights}, setup.weights);
  const auto fill = [&] {
    if (setup.model.shard().rank == 0) source.warn_of_unused("");
    source.fill_matrices("Loading the recurrent heads");
  };
  if (describes_redrafter(config)) {
    const ReDrafterWeights weights = gather_redrafter(source, config, &checkpoint, setup.model);
    fill();
    return std::make_unique<ReDrafter>(weights, setup);
  }
  const GatedShape shape = read_gated_shape(config, setup.model.config());
  GatedWeights weights = gather_gated_weights(source, shape, setup.model);
  if (shape.truncated_vocab_size > 0) {
    weights.token_map = setup.weights.copy_of(read_real_ids(
        checkpoint.at(GatedWeights::kTokenMap), shape.truncated_vocab_size, setup.model.config().vocab_size));
  }
  fill();
  return std::make_unique<GatedDrafter>(weights, setup);
}

}  // namespace

bool describes_recurrent_heads(const std::filesystem::path& heads) {
  const JsonField config = JsonField::read_if_present(heads_config_file(heads));
  return describes_gated_heads(config) || describes_redrafter(config);
}

std::unique_ptr<Drafter> make_recurrent_drafter(const DrafterSetup& setup) {
  const WorkerOptions& options = setup.options;
  if (!options.medusa_choices.empty())
    throw InputError(
        "recurrent heads grow their own tree, so they take --max-draft-len, not --medusa-choices");
  if (options.heads.empty() && !options.random_weights)
    throw InputError(
        "--drafter recurrent needs --heads; `gorgon train-heads --drafter recurrent` makes some");
  const JsonField config =
      options.heads.empty() ? JsonField() : read_config(options.heads, setup.model.config());
  return options.random_weights ? make_random(config, setup) : load(config, setup);
}

}  // namespace gorgon
