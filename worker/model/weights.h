#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "core/model_config.h"
#include "kernels/backend.h"
#include "worker/checkpoint/weight_source.h"
#include "worker/model/shard.h"

namespace gorgon {

struct Precision {
  DType weights = DType::BF16;      // Of the matrices that are not FP8.
  DType activations = DType::BF16;  // FP32 on the CPU; on a GPU, the same as `weights`.
  DType kv = DType::BF16;
  // Of the layers' matrices. FP8 is for the heads' own ones too.
  Quantize quantize = Quantize::None;
  bool widens = false;       // Turn a checkpoint's FP8 matrices into the weights' type.
  bool int4_in_fp8 = false;  // Weights of 4 bits multiply FP8 activations, and have FP8 Medusa heads.

  // Both are about a model's layers.
  bool has_int4(const ModelConfig& config) const {
    return quantize == Quantize::Int4 || config.int4_layout != Int4Layout::None;
  }
  bool multiplies_fp8(const ModelConfig& config) const {
    return has_int4(config) ? int4_in_fp8 : types(config.fp8_weights).fp8;
  }

  // For a drafter. `stored_in_fp8` is for sources that cannot see the tensors.
  WeightTypes types(bool stored_in_fp8 = false) const {
    return {weights, quantize == Quantize::Fp8 || (stored_in_fp8 && !widens), !widens, false, int4_in_fp8};
  }
};

// Any of the four matrices may be FP8, with a scale for each row, or have 4 bits.
struct LayerWeights {
  const float* attention_norm = nullptr;
  Weight qkv;                         // [this rank's queries; keys; values, hidden]
  const float* qkv_bias = nullptr;    // Optional.
  const float* query_norm = nullptr;  // Optional, as a pair.
  const float* key_norm = nullptr;
  Weight output;  // [hidden, this rank's query columns]
  const float* mlp_norm = nullptr;
  Weight gate_up;       // [2 * this rank's channels, hidden], by gate_row() and up_row()
  Weight down;          // [hidden, this rank's channels]
  float key_scale = 1;  // For an FP8 KV cache.
  float value_scale = 1;
  const float* attention_output_norm = nullptr;  // Optional, as a pair.
  const float* mlp_output_norm = nullptr;
  bool is_local = false;  // It has the config's local window and RoPE.

  std::array<const Weight*, 4> matrices() const { return {&qkv, &output, &gate_up, &down}; }
};

struct ModelWeights {
  Matrix embedding;  // [this rank's vocabulary, hidden]; never FP8.
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  Matrix lm_head;  // Shaped like `embedding`, and the same memory if they are tied; never FP8.
};

const float* gather_norm(WeightSource& source, const std::string& tensor, int size);

// The layer whose tensors' names start with `prefix`. Its qkv takes `input_width` columns.
LayerWeights gather_layer(WeightSource& source, const ModelConfig& config, const Shard& shard,
                          const std::string& prefix, int input_width);

// Reads this rank's share alone. Throws InputError, naming the file and the cause.
ModelWeights load_weights(const std::filesystem::path& model, const ModelConfig& config, const Shard& shard,
                          const Precision& precision, Arena& arena);

// For benchmarks. Its activations stay finite at any depth.
ModelWeights random_weights(const ModelConfig& config, const Shard& shard, const Precision& precision,
                            Arena& arena);

// The backend memory that either of them takes.
size_t weight_bytes(const ModelConfig& config, const Shard& shard, const Precision& precision);

}  // namespace gorgon
