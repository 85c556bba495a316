#include <algorithm>
#include <array>

#include "coordinator/api/kserve/kserve_model.h"
#include "coordinator/api/kserve/kserve_tensors.h"
#include "coordinator/request/request_json.h"

namespace gorgon::rpc {
namespace {

using namespace inference;

// One choice's part of a response. Lists of tokens are padded to `width`.
struct Row {
  const ChoiceUpdate& choice;
  const std::string& prefix;
  size_t width;
};

struct Output {
  TensorSpec spec;  // Optional outputs are sent by default only with logprobs.
  void (*push)(RawTensor& tensor, const Row& row);
};

const auto& outputs() {
  static const auto kOutputs = std::to_array<Output>({
      {{"text_output", TYPE_STRING, {-1}, false},
       [](RawTensor& tensor, const Row& row) { tensor.push(row.prefix + row.choice.text); }},
      {{"output_ids", TYPE_INT32, {-1, -1}, false},
       [](RawTensor& tensor, const Row& row) {
         const auto& tokens = row.choice.token_ids;
         for (size_t at = 0; at < row.width; ++at) tensor.push(at < tokens.size() ? tokens[at] : kNoToken);
       }},
      {{"sequence_length", TYPE_INT32, {-1}, false},
       [](RawTensor& tensor, const Row& row) {
         tensor.push(static_cast<int32_t>(row.choice.token_ids.size()));
       }},
      {{"finish_reason", TYPE_STRING, {-1}, false},
       [](RawTensor& tensor, const Row& row) {
         tensor.push(row.choice.finish_reason ? finish_reason_name(*row.choice.finish_reason) : "");
       }},
      {{"output_log_probs", TYPE_FP32, {-1, -1}, true},
       [](RawTensor& tensor, const Row& row) {
         const auto& scores = row.choice.logprobs;
         for (size_t at = 0; at < row.width; ++at)
           tensor.push(at < scores.size() ? scores[at].logprob : 0.0F);
       }},
      {{"cum_log_probs", TYPE_FP32, {-1}, true},
       [](RawTensor& tensor, const Row& row) {
         tensor.push(static_cast<float>(row.choice.cumulative_logprob.value_or(0)));
       }},
  });
  return kOutputs;
}

}  // namespace

std::string TensorSpec::datatype() const {
  return type == TYPE_STRING ? "BYTES" : DataType_Name(type).substr(std::string_view("TYPE_").size());
}

const std::vector<TensorSpec>& kserve_outputs() {
  static const std::vector<TensorSpec> kSpecs = [] {
    std::vector<TensorSpec> specs;
    for (const Output& output : outputs()) specs.push_back(output.spec);
    return specs;
  }();
  return kSpecs;
}

ModelInferResponse empty_infer_response(const InferFormat& format) {
  ModelInferResponse response;
  response.set_model_name(format.model_name);
  response.set_model_version(kModelVersion);
  response.set_id(format.id);
  return response;
}

ModelInferResponse infer_response(const InferFormat& format, const Update& update) {
  const ChoiceUpdate no_news;
  std::vector<const ChoiceUpdate*> rows(format.choices, &no_news);
  size_t width = 0;
  for (const ChoiceUpdate& choice : update.choices) {
    rows.resize(std::max<size_t>(rows.size(), choice.index + 1), &no_news);
    rows[choice.index] = &choice;
    width = std::max(width, choice.token_ids.size());
  }

  ModelInferResponse response = empty_infer_response(format);
  for (const std::string& name : format.outputs) {
    const Output& output =
        *std::ranges::find(outputs(), name, [](const Output& any) { return any.spec.name; });
    ModelInferResponse::InferOutputTensor& tensor = *response.add_outputs();
    tensor.set_name(name);
    tensor.set_datatype(output.spec.datatype());
    if (format.batched) tensor.add_shape(1);
    tensor.add_shape(std::ssize(rows));
    if (output.spec.dims.size() > 1) tensor.add_shape(static_cast<int64_t>(width));
    RawTensor raw;
    for (const ChoiceUpdate* choice : rows) output.push(raw, {*choice, format.prefix, width});
    response.add_raw_output_contents(std::move(raw.bytes));
  }
  return response;
}

}  // namespace gorgon::rpc
