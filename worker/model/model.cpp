#include "worker/model/model.h"

#include <cmath>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

// Beside what FP8 products round away, 16 bits lose next to nothing, and save a norm a third of its traffic.
DType residual_type(const ModelConfig& config, const Precision& precision) {
  return precision.activations == DType::BF16 && precision.multiplies_fp8(config) ? DType::BF16 : DType::F32;
}

}  // namespace

void cap_logits(float cap, const Matrix& logits, Backend& backend) {
  if (cap > 0 && logits.rows > 0) backend.run({Rescale{logits, cap, true}});
}

Model::Model(const ModelConfig& config, const Shard& shard, const Precision& precision, ModelWeights weights,
             int max_rows, int max_positions, Arena& arena, Collectives& collectives)
    : config_(config),
      shard_(shard),
      precision_(precision),
      weights_(std::move(weights)),
      backend_(&arena.backend()),
      decoder_(config, shard, precision.activations, residual_type(config, precision), max_rows,
               max_positions, arena, collectives),
      hidden_(arena.matrix(max_rows, config.hidden_size, precision.activations)),
      local_rows_(config.local_window > 0 ? arena.array<RowInfo>(max_rows) : nullptr) {
  decoder_.make_room_for(weights_.layers, arena);
}

RowBatch Model::seen_by_local_layers(RowBatch batch) {
  if (local_rows_ == nullptr) return batch;
  backend_->run({NarrowRows{batch.rows, batch.row_count(), config_.local_window, local_rows_}});
  batch.rows = local_rows_;
  return batch;
}

void Model::embed(const RowBatch& batch) {
  decoder_.embed(weights_.embedding, batch);
  if (!config_.traits.scales_embedding) return;
  // Transformers rounds the factor to the weights' type.
  const float root = std::sqrt(static_cast<float>(config_.hidden_size));
  float stored = 0;
  float factor = 0;
  from_floats(&root, &stored, precision_.weights, 1);
  to_floats(&stored, precision_.weights, &factor, 1);
  backend_->run({Rescale{decoder_.delta(batch.row_count()), factor}});
}

void Model::forward(const RowBatch& batch, const KvCache& cache, std::span<const LayerTap> taps) {
  decoder_.keep_whole_residual(!taps.empty());
  // Before the embedding, whose full wait lets later kernels read rows early.
  const RowBatch local = seen_by_local_layers(batch);
  embed(batch);
  for (int layer = 0; layer < config_.layer_count; ++layer)
    run_layer(layer, weights_.layers[layer].is_local ? local : batch, cache, taps);
  if (batch.sampled_count == 0) return;
  NormArgs last = decoder_.norm_args(weights_.final_norm, hidden_.first(batch.row_count()));
  last.out = hidden(batch);
  last.source_rows = batch.sampled_sources;
  last.delta_weight = weights_.layers.back().mlp_output_norm;
  decoder_.sum_and_norm(last);
}

size_t Model::streamed_bytes() const {
  size_t total = Weight(weights_.lm_head).bytes();
  for (const LayerWeights& layer : weights_.layers) {
    for (const Weight* weight : layer.matrices()) total += weight->bytes();
  }
  return total;
}

void Model::run_layer(int index, const RowBatch& batch, const KvCache& cache,
                      std::span<const LayerTap> taps) {
  const LayerWeights& layer = weights_.layers[index];
  const int rows = batch.row_count();
  KvLayer kv = cache.layer(index);
  if (kv.dtype == DType::FP8) {
    kv.key_scale = layer.key_scale;
    kv.value_scale = layer.value_scale;
  }

  NormArgs norm = decoder_.norm_args(layer.attention_norm, decoder_.normed(layer.qkv, rows));
  norm.starts_residual = index == 0;
  if (index > 0) {
    norm.delta_weight = weights_.layers[index - 1].mlp_output_norm;
    norm.spent = decoder_.gated_of(weights_.layers[index - 1], rows);
  }
  decoder_.sum_and_norm(norm);
  for (const LayerTap& tap : taps) {
    if (tap.layer == index) backend_->convert(norm.residual, tap.out.first(rows), nullptr);
  }
  decoder_.attention_block(layer, norm.out, batch, kv);
  decoder_.mlp_block(layer, rows);
}

}  // namespace gorgon
