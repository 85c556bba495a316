#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/ids.h"

namespace gorgon {

class JsonField;

struct Llama3RopeScaling {
  float factor = 8;
  float low_freq_factor = 1;
  float high_freq_factor = 4;
  int original_max_positions = 8192;
};

// The whole model's shape, whatever the rank count.
struct ModelConfig {
  std::string architecture;
  int hidden_size = 0;
  int mlp_size = 0;
  int layer_count = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int vocab_size = 0;
  int max_positions = 0;
  int sliding_window = 0;  // 0: none.
  float norm_epsilon = 1e-6F;
  float rope_theta = 10000;
  std::optional<Llama3RopeScaling> rope_scaling;
  bool tied_embeddings = false;
  bool qkv_bias = false;            // Qwen2.
  bool qk_norm = false;             // Qwen3: RMSNorm on each query and key head, before RoPE.
  DType dtype = DType::BF16;        // Of the tensors that are not quantized.
  bool fp8_weights = false;         // The checkpoint stores its layers in FP8.
  bool fp8_kv = false;              // The checkpoint asks for an FP8 KV cache.
  std::vector<TokenId> end_tokens;  // From config.json and generation_config.json.
};

// Reads a Hugging Face model folder, or a config.json by itself. Throws InputError.
ModelConfig read_model_config(const std::filesystem::path& model);

// Just the shape of a drafter's layers, which are Llama's unless `model_type` says otherwise.
ModelConfig read_layers_config(const JsonField& json);

}  // namespace gorgon
