#include "worker/drafters/medusa/medusa_weights.h"

#include <fmt/core.h>

#include "core/errors.h"
#include "core/io/json_file.h"
#include "kernels/shared/medusa_ops.h"
#include "worker/checkpoint/checkpoint_source.h"
#include "worker/drafters/medusa/medusa_layout.h"

namespace gorgon {
namespace {

MedusaWeights gather_heads(WeightSource& source, const MedusaLayout& layout, const MedusaTarget& target) {
  const ModelConfig& config = target.config;
  const Shard& shard = target.shard;
  const int hidden = config.hidden_size;
  const Range all{0, hidden};
  MedusaWeights weights;
  weights.heads = layout.heads;
  weights.block_ranks = target.whole_blocks ? 1 : shard.ranks;
  const Range mine = ChannelShares{hidden, weights.block_ranks}.of(shard.rank);
  for (int block = 0; block < layout.blocks; ++block) {
    const auto of_every_head = [&](const std::string& leaf, Range rows) {
      std::vector<TensorPart> parts(layout.heads);
      for (int head = 0; head < layout.heads; ++head)
        parts[head] = {layout.block_tensor(head, block, leaf), hidden, rows};
      return parts;
    };
    weights.blocks.push_back(
        {source.matrix({MatrixKind::Linear, of_every_head("weight", mine), hidden, all}),
         source.vector(layout.biased ? VectorKind::Bias : VectorKind::NoBias, of_every_head("bias", all))});
  }

  weights.draft_vocab_size =
      layout.token_map.empty() ? config.vocab_size : static_cast<int>(layout.token_map.size());
  const Range vocab = split_range(weights.draft_vocab_size, kVocabUnit, shard.ranks, shard.rank);
  const int stored_rows = layout.whole_projections ? config.vocab_size : weights.draft_vocab_size;
  const auto row_map = layout.whole_projections ? std::span(layout.token_map) : std::span<const TokenId>();
  for (const std::string& tensor : layout.projections) {
    weights.projections.push_back(
        source.matrix({MatrixKind::Linear, {{tensor, stored_rows, vocab}}, hidden, all, row_map}));
  }
  weights.shares_lm_head = layout.projections.empty();
  if (weights.shares_lm_head) weights.projections = {target.lm_head};
  return weights;
}

// For heads that are in no file.
MedusaLayout layout_like(const MedusaShape& shape) {
  MedusaLayout layout;
  layout.heads = shape.heads;
  layout.blocks = shape.blocks;
  for (int head = 0; head < shape.own_projections; ++head) layout.projections.push_back(std::to_string(head));
  layout.token_map.resize(shape.draft_vocab_size);
  return layout;
}

MedusaShape declared_shape(const std::filesystem::path& place, int head_count, const ModelConfig& config) {
  const JsonField json =
      JsonField::read_if_present(place.extension() == ".json" ? place : place / "config.json");
  const bool is_vllm = json["model_type"].text_or("") == "medusa";
  const JsonField heads =
      is_vllm ? json["num_heads"] : json["medusa"]["num_medusa_heads"].otherwise(json["medusa_num_heads"]);
  const JsonField blocks = is_vllm ? json["num_hidden_layers"]
                                   : json["medusa"]["num_medusa_layers"].otherwise(json["medusa_num_layers"]);
  if (!heads) return {};
  MedusaShape shape;
  shape.heads =
      head_count > 0 ? head_count : std::min(static_cast<int>(heads.integer(1, INT32_MAX)), kMaxDraftDepth);
  if (blocks) shape.blocks = static_cast<int>(blocks.integer(1, 1000));
  const bool shares_lm_head = json["version"].is_text() && json["version"].text() == "2";
  if (!shares_lm_head) shape.own_projections = json["original_lm_head"].boolean_or(false) ? 1 : shape.heads;
  if (const JsonField size = json["truncated_vocab_size"])
    shape.draft_vocab_size = static_cast<int>(size.integer(1, config.vocab_size));
  shape.fp8 = json["medusa"] && config.fp8_weights;
  return shape;
}

}  // namespace

bool has_medusa_heads(const std::filesystem::path& model) {
  const std::filesystem::path file = find_checkpoint(model, CheckpointOf::Heads);
  return !file.empty() && holds_medusa_heads(Checkpoint(file, CheckpointOf::Heads));
}

MedusaWeights load_medusa_weights(const std::filesystem::path& heads, int head_count,
                                  const MedusaTarget& target, Arena& arena) {
  const Checkpoint checkpoint(heads, CheckpointOf::Heads);
  const MedusaLayout layout = detect_medusa_layout(checkpoint, head_count, target.config);
  const auto mapped_tokens = static_cast<int>(layout.token_map.size());
  if (mapped_tokens > 0 && ceil_div(mapped_tokens, kVocabUnit) < target.shard.ranks) {
    checkpoint.refuse(fmt::format("its vocabulary of {} tokens is too small to split over {} ranks",
                                  mapped_tokens, target.shard.ranks));
  }
  CheckpointSource source(checkpoint, target.precision.types(), arena);
  MedusaWeights weights = gather_heads(source, layout, target);
  if (mapped_tokens > 0) weights.token_map = arena.copy_of(layout.token_map);
  source.fill_matrices("Loading Medusa heads");
  return weights;
}

MedusaWeights random_medusa_weights(const MedusaShape& shape, const MedusaTarget& target, Arena& arena) {
  RandomSource source(target.precision.types(shape.fp8), arena);
  const MedusaLayout layout = layout_like(shape);
  MedusaWeights weights = gather_heads(source, layout, target);
  if (!layout.token_map.empty()) weights.token_map = arena.copy_of(layout.token_map);
  return weights;
}

MedusaShape read_medusa_shape(const std::filesystem::path& heads, int head_count, const ModelConfig& config) {
  std::optional<Checkpoint> checkpoint;
  try {
    checkpoint.emplace(heads, CheckpointOf::Heads);
  } catch (const InputError&) {
    return declared_shape(heads, head_count, config);  // The weights may be yet to come.
  }
  if (!holds_medusa_heads(*checkpoint)) return {};
  const MedusaLayout layout = detect_medusa_layout(*checkpoint, head_count, config);
  return {layout.heads, layout.blocks, static_cast<int>(layout.projections.size()),
          static_cast<int>(layout.token_map.size()), layout.fp8};
}

}  // namespace gorgon
