#include "worker/model/weights.h"

#include <fmt/core.h>

#include "core/io/log.h"
#include "worker/checkpoint/checkpoint_source.h"
#include "worker/model/rope.h"

namespace gorgon {
namespace {

const float* gather_own_norm(WeightSource& source, const ModelConfig& config, const std::string& tensor,
                             int size) {
  return source.vector(config.traits.norms_add_one ? VectorKind::NormLessOne : VectorKind::Norm,
                       {{tensor, size, {0, size}}});
}

// Parts that all name one tensor lie one below the other in it.
std::vector<TensorPart> placed(std::vector<TensorPart> parts) {
  if (parts.front().tensor != parts.back().tensor) return parts;
  int rows = 0;
  for (TensorPart& part : parts) {
    part.rows = {rows + part.rows.begin, rows + part.rows.end};
    rows += part.whole_rows;
  }
  for (TensorPart& part : parts) part.whole_rows = rows;
  return parts;
}

// The channels that `order` has in the part's place.
TensorPart reordered(TensorPart part, const std::vector<int>& order) {
  for (int index = part.rows.begin; index < part.rows.end && !order.empty(); ++index)
    part.order.push_back(order[index] - part.rows.begin);
  return part;
}

// For sources that cannot see the tensors.
WeightTypes expected_types(const ModelConfig& config, const Precision& precision) {
  WeightTypes types = precision.types(config.fp8_weights);
  types.int4 = precision.has_int4(config);
  return types;
}

// Where a checkpoint keeps what lies outside the layers.
struct OuterNames {
  std::string body;
  std::string embedding;
  std::string lm_head;  // Empty: the embedding serves.
};

OuterNames outer_names(const ModelConfig& config, const std::string& body) {
  const TensorNames& names = config.traits.names;
  return {body, fmt::format("{}{}.weight", body, names.embedding),
          config.tied_embeddings ? "" : fmt::format("{}.weight", names.lm_head)};
}

OuterNames usual_names(const ModelConfig& config) {
  return outer_names(config, std::string(config.traits.names.body));
}

// A multimodal checkpoint nests its text model, in a place that depends on the version of Transformers.
OuterNames stored_names(const Checkpoint& checkpoint, const ModelConfig& config) {
  const TensorNames& names = config.traits.names;
  OuterNames found = usual_names(config);
  for (const char* body : {"language_model.model.", "model.language_model.", "language_model."}) {
    if (checkpoint.find(fmt::format("{}{}.weight", body, names.final_norm)) != nullptr)
      found = outer_names(config, body);
  }
  const StoredTensor* lm_head = checkpoint.find(fmt::format("{}.weight", names.lm_head));
  if (lm_head == nullptr) lm_head = checkpoint.find(fmt::format("language_model.{}.weight", names.lm_head));
  if (lm_head == nullptr) return found;

  const StoredTensor* embedding = checkpoint.find(found.embedding);
  if (!config.tied_embeddings) {
    found.lm_head = lm_head->name;
  } else if (embedding == nullptr) {
    found.embedding = lm_head->name;  // Of two tied tensors, a writer may have kept either.
  } else if (!embedding->has_same_values(*lm_head)) {
    log::warn(fmt::format(
        "{}: tie_word_embeddings is true, but {} differs from {}; using both, as Transformers does",
        checkpoint.file().string(), lm_head->name, embedding->name));
    found.lm_head = lm_head->name;
  }
  return found;
}

ModelWeights gather_model(WeightSource& source, const ModelConfig& config, const Shard& shard,
                          const OuterNames& outer) {
  const TensorNames& names = config.traits.names;
  const auto table = [&](const std::string& tensor) {
    return source.matrix({MatrixKind::Table,
                          {{tensor, config.vocab_size, shard.vocab}},
                          config.hidden_size,
                          {0, config.hidden_size}});
  };
  ModelWeights weights;
  weights.embedding = table(outer.embedding);
  for (int layer = 0; layer < config.layer_count; ++layer) {
    const std::string prefix = fmt::format("{}{}{}.", outer.body, names.layers, layer);
    weights.layers.push_back(gather_layer(source, config, shard, prefix, config.hidden_size));
    weights.layers.back().is_local = config.is_local(layer);
  }
  weights.final_norm = gather_own_norm(
      source, config, fmt::format("{}{}.weight", outer.body, names.final_norm), config.hidden_size);
  weights.lm_head = outer.lm_head.empty() ? weights.embedding : table(outer.lm_head);
  return weights;
}

}  // namespace

const float* gather_norm(WeightSource& source, const std::string& tensor, int size) {
  return source.vector(VectorKind::Norm, {{tensor, size, {0, size}}});
}

LayerWeights gather_layer(WeightSource& source, const ModelConfig& config, const Shard& shard,
                          const std::string& prefix, int input_width) {
  const TensorNames& names = config.traits.names;
  const auto name = [&](std::string_view module, std::string_view leaf = "weight") {
    return fmt::format("{}{}.{}", prefix, module, leaf);
  };
  const auto norm = [&](std::string_view module, int size) {
    return gather_own_norm(source, config, name(module), size);
  };
  const auto columns_of = [&](Range heads) {
    return Range{heads.begin * config.head_dim, heads.end * config.head_dim};
  };
  const int hidden = config.hidden_size;
  const int query_width = config.query_heads * config.head_dim;
  const int kv_width = config.kv_heads * config.head_dim;
  const auto qkv = [&](std::string_view leaf) {
    return placed(
        {{name(names.qkv[0], leaf), query_width, columns_of(shard.query_heads), rotation_order(config)},
         {name(names.qkv[1], leaf), kv_width, columns_of(shard.kv_heads), rotation_order(config)},
         {name(names.qkv[2], leaf), kv_width, columns_of(shard.kv_heads)}});
  };
  const auto kv_scale = [&](char which) {
    const std::string leaf = fmt::format("{}_scale", which);
    return source.scale({name(fmt::format("self_attn.{}_proj", which), leaf), name("self_attn", leaf),
                         name("self_attn", "kv_scale")});
  };
  const Range all{0, hidden};
  const TensorPart output{name(names.output), hidden, all};
  const TensorPart down{name(names.down), hidden, all};
  // The channels are dealt out in the order of the down matrix's groups, which makes those whole.
  const std::vector<int> channels = source.order_of_inputs(down, config.mlp_size);
  const TensorPart gate = reordered({name(names.gate_up[0]), config.mlp_size, shard.mlp}, channels);
  const TensorPart up = reordered({name(names.gate_up[1]), config.mlp_size, shard.mlp}, channels);
  const Range attended = columns_of(shard.query_heads);

  LayerWeights layer;
  layer.qkv = source.weight({MatrixKind::Linear, qkv("weight"), input_width, {0, input_width}});
  // Heads cannot be reordered so. A rank's would hold scraps of every scattered group.
  layer.output = config.scattered_groups && shard.ranks > 1
                     ? source.matrix({MatrixKind::Table, {output}, query_width, attended})
                     : source.weight({MatrixKind::Linear, {output}, query_width, attended});
  layer.gate_up = source.weight({MatrixKind::Gated, placed({gate, up}), hidden, all});
  layer.down = source.weight({MatrixKind::Linear, {down}, config.mlp_size, shard.mlp, {}, channels});
  layer.attention_norm = norm(names.attention_norm, hidden);
  layer.mlp_norm = norm(names.mlp_norm, hidden);
  if (config.traits.norms_outputs()) {
    layer.attention_output_norm = norm(names.attention_output_norm, hidden);
    layer.mlp_output_norm = norm(names.mlp_output_norm, hidden);
  }
  if (config.qkv_bias) layer.qkv_bias = source.vector(VectorKind::Bias, qkv("bias"));
  if (config.qk_norm) {
    layer.query_norm = norm("self_attn.q_norm", config.head_dim);
    layer.key_norm = norm("self_attn.k_norm", config.head_dim);
  }
  layer.key_scale = kv_scale('k');
  layer.value_scale = kv_scale('v');
  return layer;
}

ModelWeights load_weights(const std::filesystem::path& model, const ModelConfig& config, const Shard& shard,
                          const Precision& precision, Arena& arena) {
  const Checkpoint checkpoint(model, CheckpointOf::Model);
  const OuterNames outer = stored_names(checkpoint, config);
  WeightTypes types = precision.types();
  types.int4 = precision.quantize == Quantize::Int4;
  if (precision.has_int4(config)) {
    log::info(
        fmt::format("the layers' weights have 4 bits, {}; they multiply {} activations",
                    config.int4_layout == Int4Layout::None ? "rounded without calibration" : "as stored",
                    name_of(precision.int4_in_fp8 ? DType::FP8 : precision.activations)));
  }
  CheckpointSource source(checkpoint, types, arena, config.int4_layout);
  ModelWeights weights = gather_model(source, config, shard, outer);
  source.warn_of_unused(outer.body + std::string(config.traits.names.layers));
  source.fill_matrices("Loading weights");
  return weights;
}

ModelWeights random_weights(const ModelConfig& config, const Shard& shard, const Precision& precision,
                            Arena& arena) {
  RandomSource source(expected_types(config, precision), arena);
  return gather_model(source, config, shard, usual_names(config));
}

size_t weight_bytes(const ModelConfig& config, const Shard& shard, const Precision& precision) {
  ByteCounter counter(expected_types(config, precision));
  gather_model(counter, config, shard, usual_names(config));
  return counter.bytes();
}

}  // namespace gorgon
