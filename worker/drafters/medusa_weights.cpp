#include "worker/drafters/medusa_weights.h"

#include "worker/checkpoint/medusa_layout.h"
#include "worker/checkpoint/weight_source.h"

namespace gorgon {
namespace {

// `kept_rows` is set if the projections are stored whole, though the vocabulary is truncated.
MedusaWeights gather_heads(WeightSource& source, const MedusaShape& shape, const MedusaNames& names,
                           const ModelConfig& config, const Shard& shard, const Matrix& lm_head,
                           std::span<const TokenId> kept_rows = {}) {
  const int hidden = config.hidden_size;
  const Range all{0, hidden};
  MedusaWeights weights;
  weights.heads = shape.heads;
  weights.draft_vocab_size = shape.draft_vocab_size > 0 ? shape.draft_vocab_size : config.vocab_size;
  for (int block = 0; block < shape.blocks; ++block) {
    const auto of_every_head = [&](const std::string& leaf) {
      std::vector<TensorPart> parts(shape.heads);
      for (int head = 0; head < shape.heads; ++head)
        parts[head] = {names.block(head, block, leaf), hidden, all};
      return parts;
    };
    weights.blocks.push_back({source.matrix({MatrixKind::Linear, of_every_head("weight"), hidden, all}),
                              source.vector(VectorKind::OptionalBias, of_every_head("bias"))});
  }
  const int stored_rows = kept_rows.empty() ? weights.draft_vocab_size : config.vocab_size;
  const Range vocab = split_range(weights.draft_vocab_size, kVocabUnit, shard.ranks, shard.rank);
  for (int head = 0; head < shape.own_projections; ++head) {
    const TensorPart part{names.projection(head, shape.blocks), stored_rows, vocab};
    weights.projections.push_back(source.matrix({MatrixKind::Linear, {part}, hidden, all, kept_rows}));
  }
  if (shape.own_projections == 0) weights.projections = {lm_head};
  return weights;
}

WeightTypes types_of(const MedusaShape& shape, const Precision& precision) {
  return {precision.weights, precision.quantize || shape.fp8};
}

}  // namespace

MedusaShape random_medusa_shape(int head_count, bool own_projections, const ModelConfig& config) {
  return {
      .heads = head_count, .own_projections = own_projections ? head_count : 0, .fp8 = config.fp8_weights};
}

MedusaWeights random_medusa_weights(int head_count, bool own_projections, const ModelConfig& config,
                                    const Shard& shard, const Precision& precision, const Matrix& lm_head,
                                    Arena& arena) {
  const MedusaShape shape = random_medusa_shape(head_count, own_projections, config);
  RandomSource source(types_of(shape, precision), arena);
  return gather_heads(source, shape, {}, config, shard, lm_head);
}

size_t medusa_bytes(const MedusaShape& shape, const ModelConfig& config, const Shard& shard,
                    const Precision& precision) {
  ByteCounter counter(types_of(shape, precision));
  gather_heads(counter, shape, {}, config, shard, {});
  return counter.bytes() + shape.draft_vocab_size * sizeof(TokenId);
}

}  // namespace gorgon
