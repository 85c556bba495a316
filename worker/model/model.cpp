#include "worker/model/model.h"

#include <utility>

#include "worker/model/rope.h"

namespace gorgon {

Matrix summed_matrix(int rows, int cols, DType dtype, Arena& arena, Collectives& collectives) {
  void* memory = collectives.exchange_memory(Arena::matrix_bytes(rows, cols, dtype));
  return memory != nullptr ? Matrix{memory, dtype, rows, cols, padded_stride(cols, dtype)}
                           : arena.matrix(rows, cols, dtype);
}

Matrix ProductInput::from(Backend& backend, const Matrix& values, const Matrix& weight) const {
  const Matrix input = for_weight(weight, values.rows);
  if (input.dtype == values.dtype) return values;
  backend.convert(values, input, nullptr);
  return input;
}

Model::Model(const ModelConfig& config, const Shard& shard, const Precision& precision, ModelWeights weights,
             int max_rows, int max_positions, Arena& arena, Collectives& collectives)
    : config_(config),
      shard_(shard),
      precision_(precision),
      weights_(std::move(weights)),
      backend_(&arena.backend()),
      collectives_(&collectives),
      rotations_(arena.copy_of(rotation_table(config, max_positions))),
      residual_(arena.matrix(max_rows, config.hidden_size, DType::F32)),
      delta_(summed_matrix(max_rows, config.hidden_size, precision.activations, arena, collectives)),
      normed_(max_rows, config.hidden_size, precision.activations, arena),
      qkv_(arena.matrix(max_rows, (shard.query_heads.size() + 2 * shard.kv_heads.size()) * config.head_dim,
                        precision.activations)),
      attended_(max_rows, shard.query_heads.size() * config.head_dim, precision.activations, arena),
      gate_up_(arena.matrix(max_rows, 2 * shard.mlp.size(), precision.activations)),
      gated_(max_rows, shard.mlp.size(), precision.activations, arena),
      hidden_(arena.matrix(max_rows, config.hidden_size, precision.activations)) {
  backend_->reserve_attention(max_rows, shard.query_heads.size(), config.head_dim);
}

Matrix Model::forward(const RowBatch& batch, const KvCache& cache) {
  const int rows = batch.row_count();
  backend_->embed(weights_.embedding, shard_.vocab.begin, batch.rows, delta_.first(rows));
  collectives_->all_reduce(delta_.first(rows));
  for (int layer = 0; layer < config_.layer_count; ++layer) {
    attention_block(layer, batch, cache);
    mlp_block(weights_.layers[layer], rows);
  }
  const Matrix hidden = hidden_.first(batch.sampled_count);
  if (hidden.rows > 0) {
    NormArgs last = norm_args(weights_.final_norm, rows, hidden);
    last.source_rows = batch.sampled_sources;
    backend_->add_norm(last);
  }
  return hidden;
}

size_t Model::streamed_bytes() const {
  const auto bytes = [](const Matrix& matrix) {
    return size_t{1} * matrix.rows * matrix.cols * size_of(matrix.dtype);
  };
  size_t total = bytes(weights_.lm_head);
  for (const LayerWeights& layer : weights_.layers) {
    total += bytes(layer.qkv) + bytes(layer.output) + bytes(layer.gate_up) + bytes(layer.down);
  }
  return total;
}

NormArgs Model::norm_args(const float* weight, int rows, const Matrix& out) const {
  return {.residual = residual_.first(rows),
          .delta = delta_.first(rows),
          .weight = weight,
          .epsilon = config_.norm_epsilon,
          .out = out};
}

void Model::attention_block(int layer_index, const RowBatch& batch, const KvCache& cache) {
  const LayerWeights& layer = weights_.layers[layer_index];
  const int rows = batch.row_count();
  KvLayer kv = cache.layer(layer_index);
  if (kv.dtype == DType::FP8) {
    kv.key_scale = layer.key_scale;
    kv.value_scale = layer.value_scale;
  }

  NormArgs norm = norm_args(layer.attention_norm, rows, normed_.for_weight(layer.qkv, rows));
  norm.starts_residual = layer_index == 0;
  backend_->add_norm(norm);
  const Matrix qkv = qkv_.first(rows);
  backend_->linear(norm.out, layer.qkv, qkv);
  backend_->rotate_and_store({.qkv = qkv,
                              .query_heads = shard_.query_heads.size(),
                              .rows = batch.rows,
                              .rotations = rotations_,
                              .bias = layer.qkv_bias,
                              .query_norm = layer.query_norm,
                              .key_norm = layer.key_norm,
                              .norm_epsilon = config_.norm_epsilon,
                              .kv = kv});

  const Matrix attended = attended_.for_weight(layer.output, rows);
  for (const SegmentGroup& group : {batch.trees, batch.chains}) {
    if (group.rows.size() == 0) continue;
    backend_->attend({.qkv = qkv,
                      .out = attended,
                      .query_heads = shard_.query_heads.size(),
                      .rows = batch.rows,
                      .segments = batch.segments,
                      .row_range = group.rows,
                      .segment_range = group.segments,
                      .longest_segment = group.longest,
                      .rotations = rotations_,
                      .kv = kv,
                      .spans_only = group.spans_only});
  }
  backend_->linear(attended, layer.output, delta_.first(rows));
  collectives_->all_reduce(delta_.first(rows));
}

void Model::mlp_block(const LayerWeights& layer, int rows) {
  const Matrix normed = normed_.for_weight(layer.gate_up, rows);
  const Matrix gated = gated_.for_weight(layer.down, rows);
  backend_->add_norm(norm_args(layer.mlp_norm, rows, normed));
  backend_->gated_linear(normed, layer.gate_up, gate_up_.first(rows), gated);
  backend_->linear(gated, layer.down, delta_.first(rows));
  collectives_->all_reduce(delta_.first(rows));
}

}  // namespace gorgon
