#include "worker/model/decoder.h"

#include "kernels/shared/ops.h"
#include "worker/model/rope.h"

namespace gorgon {

Matrix columns(Matrix matrix, Range range) {
  matrix.data = matrix.row(0) + static_cast<size_t>(range.begin) * size_of(matrix.dtype);
  matrix.cols = range.size();
  return matrix;
}

Matrix ProductInput::from(Backend& backend, const Matrix& values, const Weight& weight) const {
  const Matrix input = for_weight(weight, values.rows);
  if (input.dtype == values.dtype) return values;
  backend.convert(values, input, nullptr);
  return input;
}

Decoder::RopeTables Decoder::make_tables(const ModelConfig& config, const Rope& rope, int positions,
                                         Arena& arena) {
  const Rotation* forward = arena.copy_of(rotation_table(config, rope, positions));
  if (rope.scaling.magnitude == 1) return {forward, forward};
  Rope plain = rope;
  plain.scaling.magnitude = 1;
  return {forward, arena.copy_of(rotation_table(config, plain, positions))};
}

Decoder::Decoder(const ModelConfig& config, const Shard& shard, DType activations, DType residual,
                 int max_rows, int max_positions, Arena& arena, Collectives& collectives)
    : shard_(shard),
      config_(config),
      backend_(&arena.backend()),
      collectives_(&collectives),
      rope_(make_tables(config, {config.rope_theta, config.rope_scaling}, max_positions, arena)),
      local_rope_(config.local_rope ? make_tables(config, *config.local_rope, max_positions, arena) : rope_),
      residual_(arena.matrix(max_rows, config.hidden_size, residual)),
      delta_(summed_matrix(max_rows, config.hidden_size, activations, arena, collectives)),
      normed_(max_rows, config.hidden_size, activations, arena),
      qkv_(arena.matrix(max_rows, (shard.query_heads.size() + 2 * shard.kv_heads.size()) * config.head_dim,
                        activations)),
      attended_(max_rows, shard.query_heads.size() * config.head_dim, activations, arena),
      gate_up_(arena.matrix(max_rows, 2 * shard.mlp.size(), activations)),
      gated_(max_rows, shard.mlp.size(), activations, arena) {
  if (backend_->is_gpu())
    attention_scratch_ =
        allocate_attention_scratch(max_rows, shard.query_heads.size(), config.head_dim, gate_up_, arena);
}

// It goes by the shapes alone, so that a plan without the tensors counts the same.
void Decoder::make_room_for(std::span<const LayerWeights> layers, Arena& arena) {
  int cols = 0;
  for (const LayerWeights& layer : layers) {
    for (const Weight* weight : layer.matrices()) cols = std::max(cols, weight->int4.cols());
  }
  if (cols == 0) return;
  arranged_ = arena.matrix(qkv_.rows, cols, qkv_.dtype);
  arranged_fp8_ = arena.matrix(qkv_.rows, cols, DType::FP8);
}

Matrix Decoder::arranged_for(const Weight& weight, const Matrix& input) {
  if (weight.inputs.sources == nullptr) return input;
  const Matrix arranged = columns(arranged_.first(input.rows), {0, weight.int4.cols()});
  backend_->run({ArrangeColumns{input, weight.inputs, arranged}});
  if (!weight.multiplies_fp8()) return arranged;
  const Matrix quantized = columns(arranged_fp8_.first(input.rows), {0, arranged.cols});
  backend_->convert(arranged, quantized, nullptr);
  return quantized;
}

void Decoder::embed(const Matrix& table, const RowBatch& batch) {
  backend_->embed(table, shard_.vocab.begin, batch.rows, delta(batch.row_count()));
}

NormArgs Decoder::norm_args(const float* weight, const Matrix& out) const {
  return {.residual = residual(out.rows),
          .delta = delta(out.rows),
          .weight = weight,
          .epsilon = config_.norm_epsilon,
          .out = out};
}

void Decoder::sum_and_norm(const NormArgs& args) {
  if (!whole_residual_ && !config_.traits.norms_outputs()) return collectives_->sum_and_norm(*backend_, args);
  collectives_->all_reduce(args.delta);
  backend_->add_norm(args);
}

// Returns what is left to do. Without query heads, it skips their rows of the weight.
RotateArgs Decoder::project(const LayerWeights& layer, const Matrix& input, int query_heads,
                            const RowBatch& batch, const KvLayer& kv) {
  const Range used{(shard_.query_heads.size() - query_heads) * kv.head_dim, layer.qkv.rows()};
  const Matrix qkv = columns(qkv_.first(input.rows), {0, used.size()});
  backend_->linear(arranged_for(layer.qkv, input), layer.qkv.slice(used), qkv);
  return {.qkv = qkv,
          .query_heads = query_heads,
          .rows = batch.rows,
          .rotations = rope_of(layer).forward,
          .bias = layer.qkv_bias != nullptr ? layer.qkv_bias + used.begin : nullptr,
          .query_norm = layer.query_norm,
          .key_norm = layer.key_norm,
          .norm_epsilon = config_.norm_epsilon,
          .kv = kv};
}

void Decoder::store_kv(const LayerWeights& layer, const Matrix& input, const RowBatch& batch,
                       const KvLayer& kv) {
  backend_->rotate_and_store(project(layer, input, 0, batch, kv));
}

void Decoder::attention_block(const LayerWeights& layer, const Matrix& input, const RowBatch& batch,
                              const KvLayer& kv) {
  const bool only_trees = batch.trees_in_tails && batch.chains.rows.size() == 0;
  if (only_trees) backend_->expect_kv({kv, batch.segments, batch.segment_count()});
  RotateArgs rotation = project(layer, input, shard_.query_heads.size(), batch, kv);
  if (only_trees) rotation.spent = input;  // A prompt's attention leaves the memory time to write it back.
  const Matrix attended = attended_.for_weight(layer.output, input.rows);
  const auto attention_of = [&](const SegmentGroup& group) {
    return AttentionArgs{.qkv = rotation.qkv,
                         .out = attended,
                         .query_heads = shard_.query_heads.size(),
                         .rows = batch.rows,
                         .segments = batch.segments,
                         .row_range = group.rows,
                         .segment_range = group.segments,
                         .longest_segment = group.longest,
                         .rotations = rope_of(layer).for_sinks,
                         .kv = kv,
                         .scratch = attention_scratch_,
                         .query_scalar = config_.query_scalar,
                         .score_cap = config_.score_cap};
  };
  backend_->expect_weight(layer.output);
  if (only_trees) {
    backend_->rotate_and_attend(rotation, attention_of(batch.trees));
  } else {
    backend_->rotate_and_store(rotation);
    for (const SegmentGroup& group : {batch.trees, batch.chains}) {
      if (group.rows.size() > 0) backend_->attend(attention_of(group));
    }
  }
  backend_->expect_weight(layer.gate_up);
  backend_->linear(arranged_for(layer.output, attended), layer.output, delta(input.rows));
}

void Decoder::mlp_block(const LayerWeights& layer, int rows) {
  const Matrix input = normed(layer.gate_up, rows);
  const Matrix gated = gated_of(layer, rows);
  NormArgs norm = norm_args(layer.mlp_norm, input);
  norm.delta_weight = layer.attention_output_norm;
  norm.spent = attended_.for_weight(layer.output, rows);
  sum_and_norm(norm);
  if (config_.gate == GateKind::Silu) {
    backend_->gated_linear(arranged_for(layer.gate_up, input), layer.gate_up, gate_up_.first(rows), gated);
  } else {
    backend_->linear(arranged_for(layer.gate_up, input), layer.gate_up, gate_up_.first(rows));
    backend_->gelu_gate(gate_up_.first(rows), gated);
  }
  backend_->linear(arranged_for(layer.down, gated), layer.down, delta(rows));
}

}  // namespace gorgon
