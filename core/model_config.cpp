#include "core/model_config.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/errors.h"
#include "core/io/json_file.h"
#include "core/quantization_config.h"

namespace gorgon {
namespace {

// Bounds that keep every product of sizes within its integer type.
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxCount = 1 << 10;
constexpr int kMaxLength = 1 << 24;

// The defaults are Transformers', for keys that a config leaves out.
struct Family {
  std::string_view architecture;
  std::string_view model_type;
  int default_positions = 0;
  int default_head_dim = 0;  // 0: hidden size / query heads.
  bool qkv_bias = false;
  bool qk_norm = false;
};

constexpr std::array kFamilies = {
    Family{"LlamaForCausalLM", "llama", 2048},
    Family{"LLaMAForCausalLM", "llama", 2048},
    Family{"MistralForCausalLM", "mistral", 131072},
    Family{.architecture = "Qwen2ForCausalLM",
           .model_type = "qwen2",
           .default_positions = 32768,
           .qkv_bias = true},
    Family{.architecture = "Qwen3ForCausalLM",
           .model_type = "qwen3",
           .default_positions = 32768,
           .default_head_dim = 128,
           .qk_norm = true},
};

int count_of(const JsonField& field, int most) { return static_cast<int>(field.integer(1, most)); }
int count_or(const JsonField& field, int most, int fallback) {
  return field ? count_of(field, most) : fallback;
}

float positive(const JsonField& field) {
  const auto value = static_cast<float>(field.number());
  if (value <= 0 || !std::isfinite(value)) field.refuse("must be positive and finite");
  return value;
}

const Family& family_of(const JsonField& json) {
  const auto architectures = json["architectures"].items();
  const std::string architecture = architectures.empty() ? "" : architectures.front().text();
  const std::string model_type = json["model_type"].text_or("");
  // A backbone that was saved with its heads may bear the name of their wrapper class.
  const bool by_type = architecture.empty() || architecture.find("Medusa") != std::string::npos;
  for (const Family& family : kFamilies) {
    if (by_type ? family.model_type == model_type : family.architecture == architecture) return family;
  }
  if (model_type == "medusa" || (json["medusa_num_heads"] && !json["hidden_size"])) {
    json.refuse("describes Medusa heads: pass this folder as --heads, and their base model as --model");
  }
  const JsonField name = by_type ? json["model_type"] : architectures.front();
  name.refuse(
      fmt::format("is {}; the supported families are Llama, Mistral, Qwen2 and Qwen3 (dense)", name.text()));
}

void refuse_other_layers(const JsonField& json, const Family& family) {
  const JsonField activation = json["hidden_act"];
  if (const std::string name = activation.text_or("silu"); name != "silu" && name != "swish") {
    activation.refuse(fmt::format("is {}; only silu is supported", name));
  }
  for (const std::string key : {"attention_bias", "mlp_bias", "rope_interleaved"}) {
    const bool is_implied = family.qkv_bias && key == "attention_bias";
    if (json[key].boolean_or(false) && !is_implied) json[key].refuse("is true, which is not supported");
  }
}

void read_shape(const JsonField& json, const Family& family, ModelConfig& config) {
  config.hidden_size = count_of(json["hidden_size"], kMaxWidth);
  config.mlp_size = count_of(json["intermediate_size"], kMaxWidth);
  config.layer_count = count_of(json["num_hidden_layers"], kMaxCount);
  config.vocab_size = count_of(json["vocab_size"], kMaxLength);
  config.query_heads = count_of(json["num_attention_heads"], kMaxCount);
  config.kv_heads = count_or(json["num_key_value_heads"], kMaxCount, config.query_heads);
  if (config.query_heads % config.kv_heads != 0) {
    json["num_key_value_heads"].refuse(fmt::format("must divide the {} query heads", config.query_heads));
  }
  const int even_share = config.hidden_size / config.query_heads;
  config.head_dim = count_or(json["head_dim"], kMaxCount,
                             family.default_head_dim > 0 ? family.default_head_dim : even_share);
  if (config.head_dim == 0 || config.head_dim % 2 != 0 || config.head_dim > kMaxCount) {
    json["head_dim"].refuse(
        fmt::format("comes to {}; it must be even, from 2 to {}", config.head_dim, kMaxCount));
  }
  // Vicuna's long-context models give their length under the second key.
  config.max_positions =
      std::max(count_or(json["max_position_embeddings"], kMaxLength, family.default_positions),
               count_or(json["max_sequence_length"], kMaxLength, 0));
}

void read_rope(const JsonField& json, ModelConfig& config) {
  const JsonField rope = json["rope_scaling"].otherwise(json["rope_parameters"]);
  const auto setting = [&](const std::string& key) {
    return rope[key].otherwise(json["rope_parameters"][key]).otherwise(json[key]);
  };
  if (const JsonField theta = setting("rope_theta")) config.rope_theta = positive(theta);
  if (const JsonField part = setting("partial_rotary_factor"); part && part.number() != 1) {
    part.refuse("must be 1: rotating part of a head is not supported");
  }
  const JsonField type = rope["rope_type"].otherwise(rope["type"]);
  const bool is_plain = std::ranges::all_of(rope.keys(), [](const auto& key) { return key == "rope_theta"; });
  const std::string name = is_plain ? "default" : type.text();
  if (name == "llama3") {
    config.rope_scaling = {
        positive(rope["factor"]), positive(rope["low_freq_factor"]), positive(rope["high_freq_factor"]),
        count_or(setting("original_max_position_embeddings"), kMaxLength, config.max_positions)};
    if (config.rope_scaling->high_freq_factor <= config.rope_scaling->low_freq_factor) {
      rope["high_freq_factor"].refuse("must be greater than low_freq_factor");
    }
  } else if (name == "linear") {
    // The llama3 rule slows every wavelength that is longer than the original context: here, all of them.
    config.rope_scaling = {.factor = positive(rope["factor"]), .original_max_positions = 0};
  } else if (name != "default") {
    type.refuse(fmt::format("is {}; the supported RoPE types are default, linear and llama3", name));
  }
}

int sliding_window_of(const JsonField& json, const Family& family, int layer_count) {
  const bool is_qwen = family.model_type.starts_with("qwen");
  if (is_qwen ? !json["use_sliding_window"].boolean_or(false) : family.model_type != "mistral") return 0;
  const JsonField window = json["sliding_window"];
  if (!window && !window.is_missing()) return 0;
  int64_t full_layers = 0;
  if (const JsonField types = json["layer_types"]) {
    full_layers = std::ranges::count(types.items(), "full_attention", &JsonField::text);
  } else if (is_qwen) {
    full_layers = json["max_window_layers"].integer(0, kMaxCount);
  }
  if (full_layers >= layer_count) return 0;
  if (full_layers > 0) window.refuse("applies to only some of the layers, which is not supported");
  return count_or(window, kMaxLength, 4096);
}

DType dtype_of(const JsonField& json) {
  const JsonField field = json["dtype"].otherwise(json["torch_dtype"]);
  const std::string name = field.text_or("bfloat16");
  if (name == "float32") return DType::F32;
  if (name == "float16") return DType::F16;
  if (name != "bfloat16") field.refuse(fmt::format("is {}; expected bfloat16, float16 or float32", name));
  return DType::BF16;
}

void add_end_tokens(const JsonField& json, ModelConfig& config) {
  const JsonField field = json["eos_token_id"];
  if (!field) return;
  for (const JsonField& item : field.is_list() ? field.items() : std::vector{field}) {
    // A token outside the vocabulary can never come, as in a config whose vocabulary was cut down.
    const auto token = static_cast<TokenId>(item.integer(INT32_MIN, INT32_MAX));
    if (Range{0, config.vocab_size}.contains(token) && std::ranges::count(config.end_tokens, token) == 0) {
      config.end_tokens.push_back(token);
    }
  }
}

// The file `name` beside config.json, or PREFIX`name` beside PREFIXconfig.json.
JsonField read_companion(const std::filesystem::path& config_file, const std::string& name) {
  constexpr std::string_view kSuffix = "config.json";
  const std::string path = config_file.string();
  if (!path.ends_with(kSuffix)) return {};
  return JsonField::read_if_present(path.substr(0, path.size() - kSuffix.size()) + name);
}

ModelConfig read_layers(const JsonField& json, const Family& family) {
  refuse_other_layers(json, family);
  ModelConfig config;
  config.architecture = family.architecture;
  config.qkv_bias = family.qkv_bias;
  config.qk_norm = family.qk_norm;
  read_shape(json, family, config);
  read_rope(json, config);
  if (const JsonField epsilon = json["rms_norm_eps"]) config.norm_epsilon = positive(epsilon);
  return config;
}

}  // namespace

ModelConfig read_layers_config(const JsonField& json) {
  const std::string type = json["model_type"].text_or("llama");
  const auto* family = std::ranges::find(kFamilies, type, &Family::model_type);
  if (family == kFamilies.end())
    json["model_type"].refuse(
        fmt::format("is {}; a drafter's layers must be llama, mistral, qwen2 or qwen3", type));
  return read_layers(json, *family);
}

ModelConfig read_model_config(const std::filesystem::path& model) {
  std::error_code unreadable;
  const std::filesystem::path file = is_directory(model, unreadable) ? model / "config.json" : model;
  if (file.extension() != ".json" && is_regular_file(file, unreadable)) {
    throw InputError(fmt::format(
        "{}: a model is a folder with a config.json, not one file; GGUF is not supported", file.string()));
  }
  const JsonField json = JsonField::read(file);
  const Family& family = family_of(json);
  ModelConfig config = read_layers(json, family);
  config.sliding_window = sliding_window_of(json, family, config.layer_count);
  config.tied_embeddings = json["tie_word_embeddings"].boolean_or(false);
  config.dtype = dtype_of(json);
  const Quantization quantization = read_quantization(json, read_companion(file, "hf_quant_config.json"));
  config.fp8_weights = quantization.fp8_weights;
  config.fp8_kv = quantization.fp8_kv;
  add_end_tokens(json, config);
  add_end_tokens(read_companion(file, "generation_config.json"), config);
  return config;
}

}  // namespace gorgon
