#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/api/kserve/kserve_model.h"
#include "coordinator/api/kserve/kserve_tensors.h"
#include "coordinator/request/request_json.h"
#include "coordinator/request/sampling_fields.h"

namespace gorgon::rpc {
namespace {

using nlohmann::json;
using namespace inference;

// Current TensorRT-LLM puts this before its sampling inputs.
constexpr std::string_view kPrefix = "sampling_param_";

struct Alias {
  std::string_view name;
  std::string_view meaning;
};

constexpr auto kAliases = std::to_array<Alias>({
    {"min_length", "min_tokens"},
    {"stop_words", "stop"},
    {"random_seed", "seed"},
    {"beam_width", "num_beams"},
    {"len_penalty", "length_penalty"},
    {"num_return_sequences", "n"},
    {"runtime_top_k", "top_k"},
    {"runtime_top_p", "top_p"},
    {"runtime_top_p_decay", "top_p_decay"},
    {"runtime_top_p_min", "top_p_min"},
    {"runtime_top_p_reset_ids", "top_p_reset_id"},
    {"beam_search_diversity_rate", "beam_diversity_rate"},
    {"request_output_len", "max_tokens"},
    {"streaming", "stream"},
    {"exclude_input_from_output", "exclude_input_in_output"},
});

std::string_view meaning_of(std::string_view name) {
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  const auto* alias = std::ranges::find(kAliases, name, &Alias::name);
  return alias == kAliases.end() ? name : alias->meaning;
}

template <class Value>
constexpr DataType kTypeOf = TYPE_STRING;  // Also choices by name, and maps and nested lists as JSON.
template <>
constexpr DataType kTypeOf<int> = TYPE_INT32;
template <>
constexpr DataType kTypeOf<uint64_t> = TYPE_UINT64;
template <>
constexpr DataType kTypeOf<float> = TYPE_FP32;
template <>
constexpr DataType kTypeOf<bool> = TYPE_BOOL;
template <class Value>
constexpr DataType kTypeOf<std::optional<Value>> = kTypeOf<Value>;
template <class Value>
constexpr DataType kTypeOf<std::vector<Value>> = kTypeOf<Value>;
template <>
constexpr DataType kTypeOf<IntLists> = TYPE_STRING;

TensorSpec spec_of(const SamplingField& field) {
  return std::visit(
      [&]<class Value>(Value SamplingParams::* /*member*/) {
        const bool list = std::ranges::range<Value> && !std::is_same_v<Value, std::vector<TokenBias>> &&
                          !std::is_same_v<Value, IntLists> && !std::is_base_of_v<std::string, Value>;
        return TensorSpec{std::string(field.name), kTypeOf<Value>, {list ? -1 : 1}};
      },
      field.member);
}

// Collects a request's inputs and parameters in any order, then settles those that depend on each other.
class InferReader {
 public:
  void read(std::string_view given_name, const json& value) {
    const std::string_view name = meaning_of(given_name);
    if (value.is_null() || read_prompt(name, value) || read_format(name, value) || read_sampling(name, value))
      return;
    refuse(fmt::format("unknown input or parameter {}", quoted_excerpt(given_name)));
  }

  InferCall finish() && {
    if (prompts_ != 1) refuse("exactly one of text_input and input_ids is required");
    settle_sampling();
    if (input_length_) {
      auto* tokens = std::get_if<std::vector<TokenId>>(&call_.request.prompt);
      if (tokens == nullptr || *input_length_ < 1 || *input_length_ > std::ssize(*tokens))
        refuse("input_lengths must be from 1 to the number of input_ids");
      tokens->resize(*input_length_);  // The rest is padding.
    }
    call_.format.choices = call_.request.sampling.n;
    // The vLLM backend repeats the prompt unless it streams or is told not to.
    const bool exclude_input = exclude_input_.value_or(!vllm_dialect_);
    const auto* text = std::get_if<std::string>(&call_.request.prompt);
    if (!exclude_input && (exclude_input_ || !call_.format.stream)) {
      if (text != nullptr) call_.format.prefix = *text;
      if (text == nullptr && exclude_input_) refuse("exclude_input_in_output must be true with input_ids");
    }
    return std::move(call_);
  }

 private:
  bool read_prompt(std::string_view name, const json& value) {
    if (name == "text_input") {
      if (value.is_array()) refuse("text_input must have one element; send each prompt as its own request");
      call_.request.prompt = read_json<std::string>(value, name);
    } else if (name == "input_ids") {
      auto& tokens = call_.request.prompt.emplace<std::vector<TokenId>>();
      for (const json& token : value) tokens.push_back(read_json<int>(token, "each item of input_ids"));
    } else {
      return false;
    }
    ++prompts_;
    return true;
  }

  bool read_format(std::string_view name, const json& value) {
    if (name == "stream") {
      call_.format.stream = read_json<bool>(value, name);
    } else if (name == "triton_enable_empty_final_response") {
      call_.format.empty_final_response = read_json<bool>(value, name);
    } else if (name == "exclude_input_in_output") {
      exclude_input_ = read_json<bool>(value, name);
    } else if (name == "input_lengths") {
      input_length_ = read_json<int>(value, name);
    } else if (name == "return_context_logits" || name == "return_generation_logits") {
      if (read_json<bool>(value, name)) refuse(fmt::format("{} is not supported", name));
    } else {
      return name == "pad_id";  // Prompts are never padded here, so any value holds.
    }
    return true;
  }

  bool read_sampling(std::string_view name, const json& value) {
    SamplingParams& sampling = call_.request.sampling;
    if (name == "sampling_parameters" && !vllm_dialect_) {
      vllm_dialect_ = true;
      const json fields = parse_request_json(read_json<std::string>(value, name), name);
      if (!fields.is_object()) refuse("sampling_parameters must be a JSON object");
      for (const auto& [field, given] : fields.items()) read(field, given);
    } else if (name == "return_log_probs") {
      if (read_json<bool>(value, name)) sampling.logprobs = sampling.logprobs.value_or(0);
    } else if (name == "end_id") {
      end_id_ = read_json<int>(value, name);
    } else if (name == "speculate") {
      call_.request.speculate = read_json<bool>(value, name);
    } else if (const SamplingField* field = find_sampling_field(name)) {
      set_sampling_field(sampling, *field, value);
    } else {
      return false;
    }
    return true;
  }

  void settle_sampling() {
    SamplingParams& sampling = call_.request.sampling;
    if (sampling.prompt_logprobs) refuse("prompt_logprobs is not supported over KServe");
    if (!sampling.tools.empty() || sampling.include_reasoning)
      refuse("tools and include_reasoning are not supported over KServe, which returns only text");
    if (sampling.logprobs.value_or(0) > 0)
      refuse("logprobs must be 0 over KServe, which returns no alternatives");
    if (end_id_ == kNoToken) {
      sampling.ignore_eos = true;
    } else if (end_id_) {
      sampling.stop_token_ids.push_back(*end_id_);
    }
  }

  InferCall call_;
  int prompts_ = 0;
  bool vllm_dialect_ = false;
  std::optional<bool> exclude_input_;
  std::optional<int> input_length_;
  std::optional<TokenId> end_id_;
};

std::vector<std::string> requested_outputs(const ModelInferRequest& message, bool logprobs) {
  std::vector<std::string> names;
  for (const auto& output : message.outputs()) {
    if (std::ranges::count(kserve_outputs(), output.name(), &TensorSpec::name) == 0) {
      refuse(fmt::format("unknown output {}", quoted_excerpt(output.name())));
    }
    if (std::ranges::count(names, output.name()) == 0) names.push_back(output.name());
  }
  if (!names.empty()) return names;
  for (const TensorSpec& spec : kserve_outputs()) {
    if (logprobs || !spec.optional) names.push_back(spec.name);
  }
  return names;
}

}  // namespace

std::vector<TensorSpec> kserve_inputs() {
  std::vector<TensorSpec> specs{{"text_input", TYPE_STRING, {1}, /*optional=*/false},
                                {"input_ids", TYPE_INT32, {-1}},
                                {"sampling_parameters", TYPE_STRING, {1}},
                                {"input_lengths", TYPE_INT32, {1}},
                                {"end_id", TYPE_INT32, {1}},
                                {"pad_id", TYPE_INT32, {1}}};
  for (const char* name : {"stream", "exclude_input_in_output", "return_log_probs", "speculate"}) {
    specs.push_back({name, TYPE_BOOL, {1}});
  }
  for (const SamplingField& field : sampling_fields()) specs.push_back(spec_of(field));

  const auto add_copy = [&](std::string_view original, std::string name) {
    TensorSpec copy = *std::ranges::find(specs, original, &TensorSpec::name);
    copy.name = std::move(name);
    specs.push_back(std::move(copy));
  };
  for (const Alias& alias : kAliases) add_copy(alias.meaning, std::string(alias.name));
  for (const SamplingField& field : sampling_fields())
    add_copy(field.name, fmt::format("{}{}", kPrefix, field.name));
  add_copy("exclude_input_in_output", fmt::format("{}exclude_input_from_output", kPrefix));
  return specs;
}

InferCall read_infer_request(const ModelInferRequest& message) {
  InferReader reader;
  bool batched = false;
  for (int index = 0; index < message.inputs_size(); ++index) {
    const auto& input = message.inputs(index);
    const json elements = read_tensor(message, index);
    reader.read(input.name(), elements.size() == 1 ? elements.front() : elements);
    if (input.name() == "text_input" || input.name() == "input_ids") {
      batched = input.shape_size() > 1;
      if (batched && input.shape(0) != 1) refuse(input.name() + " must hold one prompt");
    }
  }
  for (const auto& [name, parameter] : message.parameters()) reader.read(name, read_parameter(parameter));

  InferCall call = std::move(reader).finish();
  call.format.model_name = message.model_name();
  call.format.id = message.id();
  call.format.batched = batched;
  call.format.outputs = requested_outputs(message, call.request.sampling.logprobs.has_value());
  return call;
}

}  // namespace gorgon::rpc
