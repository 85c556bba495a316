#include "worker/model/weights.h"

#include <fmt/core.h>

#include "worker/checkpoint/checkpoint_source.h"

namespace gorgon {

const float* gather_norm(WeightSource& source, const std::string& tensor, int size) {
  return source.vector(VectorKind::Norm, {{tensor, size, {0, size}}});
}

LayerWeights gather_layer(WeightSource& source, const ModelConfig& config, const Shard& shard,
                          const std::string& prefix, int input_width) {
  const auto name = [&](const std::string& tensor) { return prefix + tensor; };
  const auto columns_of = [&](Range heads) {
    return Range{heads.begin * config.head_dim, heads.end * config.head_dim};
  };
  const int hidden = config.hidden_size;
  const int query_width = config.query_heads * config.head_dim;
  const int kv_width = config.kv_heads * config.head_dim;
  const auto qkv = [&](const std::string& leaf) -> std::vector<TensorPart> {
    return {{name("self_attn.q_proj." + leaf), query_width, columns_of(shard.query_heads)},
            {name("self_attn.k_proj." + leaf), kv_width, columns_of(shard.kv_heads)},
            {name("self_attn.v_proj." + leaf), kv_width, columns_of(shard.kv_heads)}};
  };
  const auto kv_scale = [&](char which) {
    return source.scale({name(fmt::format("self_attn.{0}_proj.{0}_scale", which)),
                         name(fmt::format("self_attn.{}_scale", which)), name("self_attn.kv_scale")});
  };
  const Range all{0, hidden};
  const TensorPart output{name("self_attn.o_proj.weight"), hidden, all};
  const TensorPart gate{name("mlp.gate_proj.weight"), config.mlp_size, shard.mlp};
  const TensorPart up{name("mlp.up_proj.weight"), config.mlp_size, shard.mlp};
  const TensorPart down{name("mlp.down_proj.weight"), hidden, all};

  LayerWeights layer;
  layer.qkv = source.matrix({MatrixKind::Linear, qkv("weight"), input_width, {0, input_width}});
  layer.output = source.matrix({MatrixKind::Linear, {output}, query_width, columns_of(shard.query_heads)});
  layer.gate_up = source.matrix({MatrixKind::Gated, {gate, up}, hidden, all});
  layer.down = source.matrix({MatrixKind::Linear, {down}, config.mlp_size, shard.mlp});
  layer.attention_norm = gather_norm(source, name("input_layernorm.weight"), hidden);
  layer.mlp_norm = gather_norm(source, name("post_attention_layernorm.weight"), hidden);
  if (config.qkv_bias) layer.qkv_bias = source.vector(VectorKind::Bias, qkv("bias"));
  if (config.qk_norm) {
    layer.query_norm = gather_norm(source, name("self_attn.q_norm.weight"), config.head_dim);
    layer.key_norm = gather_norm(source, name("self_attn.k_norm.weight"), config.head_dim);
  }
  layer.key_scale = kv_scale('k');
  layer.value_scale = kv_scale('v');
  return layer;
}

namespace {

constexpr const char* kEmbedding = "model.embed_tokens.weight";
constexpr const char* kLmHead = "lm_head.weight";

ModelWeights gather_model(WeightSource& source, const ModelConfig& config, const Shard& shard,
                          const std::string& embedding = kEmbedding) {
  const auto table = [&](const std::string& tensor) {
    return source.matrix({MatrixKind::Table,
                          {{tensor, config.vocab_size, shard.vocab}},
                          config.hidden_size,
                          {0, config.hidden_size}});
  };
  ModelWeights weights;
  weights.embedding = table(embedding);
  for (int layer = 0; layer < config.layer_count; ++layer) {
    weights.layers.push_back(
        gather_layer(source, config, shard, fmt::format("model.layers.{}.", layer), config.hidden_size));
  }
  weights.final_norm = gather_norm(source, "model.norm.weight", config.hidden_size);
  weights.lm_head = config.tied_embeddings ? weights.embedding : table(kLmHead);
  return weights;
}

WeightTypes types_of(const ModelConfig& config, const Precision& precision) {
  return {precision.weights, precision.quantize || config.fp8_weights};
}

}  // namespace

ModelWeights load_weights(const std::filesystem::path& model, const ModelConfig& config, const Shard& shard,
                          const Precision& precision, Arena& arena) {
  const Checkpoint checkpoint(model, CheckpointOf::Model);
  // Of two tied tensors, a writer may have kept either.
  const bool kept_lm_head =
      config.tied_embeddings && checkpoint.find(kEmbedding) == nullptr && checkpoint.find(kLmHead) != nullptr;
  CheckpointSource source(checkpoint, {precision.weights, precision.quantize}, arena);
  ModelWeights weights = gather_model(source, config, shard, kept_lm_head ? kLmHead : kEmbedding);
  source.warn_of_unused("model.layers.");
  source.fill_matrices("Loading weights");
  return weights;
}

ModelWeights random_weights(const ModelConfig& config, const Shard& shard, const Precision& precision,
                            Arena& arena) {
  RandomSource source(types_of(config, precision), arena);
  return gather_model(source, config, shard);
}

size_t weight_bytes(const ModelConfig& config, const Shard& shard, const Precision& precision) {
  ByteCounter counter(types_of(config, precision));
  gather_model(counter, config, shard);
  return counter.bytes();
}

}  // namespace gorgon
