#include "worker/drafters/recurrent/gated_weights.h"

#include <fmt/core.h>

#include "core/errors.h"
#include "worker/checkpoint/weight_source.h"

namespace gorgon {

std::string GatedWeights::block_tensor(int block, std::string_view matrix) {
  return fmt::format("blocks.{}.{}.weight", block, matrix);
}

GatedShape read_gated_shape(const JsonField& config, const ModelConfig& model) {
  if (const JsonField version = config["format_version"];
      version.integer(1, INT32_MAX) != GatedShape::kFormatVersion)
    version.refuse("is of a later Gorgon than this one");
  GatedShape shape{.width = static_cast<int>(config["width"].integer(1, model.hidden_size)),
                   .blocks = static_cast<int>(config["blocks"].integer(1, GatedShape::kMaxBlocks)),
                   .depth = static_cast<int>(config["depth"].integer(1, kMaxDraftDepth))};
  if (shape.width % GatedShape::kWidthUnit != 0)
    config["width"].refuse(fmt::format("must be a multiple of {}", GatedShape::kWidthUnit));
  if (const JsonField size = config["truncated_vocab_size"])
    shape.truncated_vocab_size = static_cast<int>(size.integer(1, model.vocab_size));
  return shape;
}

GatedWeights gather_gated_weights(WeightSource& source, const GatedShape& shape, const Model& model) {
  const int hidden = model.config().hidden_size;
  const int width = shape.width;
  const auto all_of = [](const std::string& tensor, int rows) { return TensorPart{tensor, rows, {0, rows}}; };
  const auto matrix = [&](const TensorPart& part, int cols) {
    return source.matrix({MatrixKind::Linear, {part}, cols, {0, cols}});
  };

  GatedWeights weights;
  weights.shape = shape;
  weights.hidden_proj = matrix(all_of(GatedWeights::kHiddenProj, width), hidden);
  weights.token_proj = matrix(all_of(GatedWeights::kTokenProj, width), hidden);
  weights.state_proj = matrix(all_of(GatedWeights::kStateProj, width), width);
  for (int block = 0; block < shape.blocks; ++block) {
    const auto part = [&](std::string_view name, int rows) {
      return all_of(GatedWeights::block_tensor(block, name), rows);
    };
    const std::vector gate_up{part("gate_proj", shape.channels()), part("up_proj", shape.channels())};
    weights.blocks.push_back({source.matrix({MatrixKind::Gated, gate_up, width, {0, width}}),
                              matrix(part("down_proj", width), shape.channels())});
  }

  const int tokens = shape.truncated_vocab_size;
  if (tokens == 0) {
    weights.output_proj = matrix(all_of(GatedWeights::kOutputProj, hidden), width);
    return weights;
  }
  const Shard& shard = model.shard();
  if (ceil_div(tokens, kVocabUnit) < shard.ranks) {
    throw InputError(
        fmt::format("the recurrent heads' vocabulary of {} tokens is too small to split over {} ranks",
                    tokens, shard.ranks));
  }
  weights.lm_head = matrix(
      {GatedWeights::kLmHead, tokens, split_range(tokens, kVocabUnit, shard.ranks, shard.rank)}, width);
  return weights;
}

}  // namespace gorgon
