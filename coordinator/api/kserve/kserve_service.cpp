#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "coordinator/api/grpc/services.h"
#include "coordinator/api/grpc/wire.h"
#include "coordinator/api/kserve/kserve_model.h"
#include "coordinator/request/request_json.h"

namespace gorgon::rpc {
namespace {

using namespace inference;

constexpr const char* kPlatform = "gorgon";
constexpr size_t kMaxIdBytes = 1024;  // Ids are kept, and repeated in every response.

// The names in Triton's own examples, which clients often have built in.
constexpr auto kStockNames =
    std::to_array<std::string_view>({"ensemble", "tensorrt_llm", "tensorrt_llm_bls", "vllm_model"});

bool is_served(const Gateway& gateway, const std::string& name, const std::string& version) {
  const bool known = name == gateway.model_name() || std::ranges::count(kStockNames, name) > 0;
  return known && (version.empty() || version == kModelVersion);
}

void require_model(const Gateway& gateway, const std::string& name, const std::string& version) {
  if (is_served(gateway, name, version)) return;
  throw Refusal(RefusalCause::NotFound,
                fmt::format("no model {} of version {} is served; '{}' of version '{}' is",
                            quoted_excerpt(name), quoted_excerpt(version.empty() ? kModelVersion : version),
                            gateway.model_name(), kModelVersion));
}

InferCall admit(const Gateway& gateway, const ModelInferRequest& message) {
  require_model(gateway, message.model_name(), message.model_version());
  if (message.id().size() > kMaxIdBytes) refuse(fmt::format("id may have at most {} bytes", kMaxIdBytes));
  return read_infer_request(message);
}

std::string streamed(ModelInferResponse response, bool is_final, const char* error = "") {
  (*response.mutable_parameters())["triton_final_response"].set_bool_param(is_final);
  ModelStreamInferResponse wrapped;
  *wrapped.mutable_infer_response() = std::move(response);
  wrapped.set_error_message(error);
  return wrapped.SerializeAsString();
}

// Several clients discard a stream's flagged message, so its text comes in the message before.
std::vector<std::string> stream_messages(InferFormat& format, const Update& update) {
  if (update.error) return {streamed(empty_infer_response(format), true, update.error->what())};
  const bool only_message = !format.stream && !format.empty_final_response;
  std::vector<std::string> messages;
  messages.push_back(streamed(infer_response(format, update), only_message));
  format.prefix.clear();
  if (update.last && !only_message) {
    // A client that has not asked for an empty response expects every one to have its outputs.
    messages.push_back(streamed(
        format.empty_final_response ? empty_infer_response(format) : infer_response(format, {}), true));
  }
  return messages;
}

// Every choice's row repeats the prefix, and is as wide as the widest. Serializing copies them twice.
auto padding_of(const InferFormat& format) {
  return [choices = static_cast<size_t>(std::clamp(format.choices, 1, kMaxChoices)),
          prefix = format.prefix.size()](const Update& update) {
    size_t width = 0;
    for (const ChoiceUpdate& choice : update.choices) width = std::max(width, choice.token_ids.size());
    return 3 * choices * (prefix + width * (sizeof(TokenId) + sizeof(float)));
  };
}

Exchange read_infer(const Gateway& gateway, const std::string& bytes) {
  InferCall call = admit(gateway, parsed<ModelInferRequest>(bytes));
  const auto padding = padding_of(call.format);
  return {std::move(call.request), Pace::Whole,
          [format = std::move(call.format)](const Update& whole) {
            std::vector<std::string> messages;
            messages.push_back(infer_response(format, whole).SerializeAsString());
            return messages;
          },
          padding};
}

Exchange read_stream_infer(const Gateway& gateway, const std::string& bytes) {
  const auto message = parsed<ModelInferRequest>(bytes);
  InferCall call;
  std::exception_ptr refusal;
  try {
    call = admit(gateway, message);
  } catch (const RequestError&) {
    refusal = std::current_exception();
    if (message.id().size() <= kMaxIdBytes) call.format.id = message.id();
    call.format.model_name = gateway.model_name();
  }
  const Pace pace{call.format.stream};
  const auto padding = padding_of(call.format);
  return {std::move(call.request), pace,
          [format = std::move(call.format)](const Update& update) mutable {
            return stream_messages(format, update);
          },
          padding, refusal};
}

void describe(const std::vector<TensorSpec>& specs,
              google::protobuf::RepeatedPtrField<ModelMetadataResponse::TensorMetadata>& tensors) {
  for (const TensorSpec& spec : specs) {
    ModelMetadataResponse::TensorMetadata& tensor = *tensors.Add();
    tensor.set_name(spec.name);
    tensor.set_datatype(spec.datatype());
    tensor.mutable_shape()->Add(spec.dims.begin(), spec.dims.end());
  }
}

template <class Port>
Port& configure(Port& port, const TensorSpec& spec) {
  port.set_name(spec.name);
  port.set_data_type(spec.type);
  port.mutable_dims()->Add(spec.dims.begin(), spec.dims.end());
  return port;
}

std::string answer_live(const Gateway& /*gateway*/, const std::string& /*bytes*/) {
  ServerLiveResponse response;
  response.set_live(true);
  return response.SerializeAsString();
}

std::string answer_ready(const Gateway& gateway, const std::string& /*bytes*/) {
  ServerReadyResponse response;
  response.set_ready(gateway.serving());
  return response.SerializeAsString();
}

std::string answer_model_ready(const Gateway& gateway, const std::string& bytes) {
  const auto request = parsed<ModelReadyRequest>(bytes);
  ModelReadyResponse response;
  response.set_ready(gateway.serving() && is_served(gateway, request.name(), request.version()));
  return response.SerializeAsString();
}

std::string answer_server_metadata(const Gateway& /*gateway*/, const std::string& /*bytes*/) {
  ServerMetadataResponse response;
  response.set_name(kPlatform);
  response.set_version(std::string(gorgon_version()));
  response.add_extensions("model_configuration");
  response.add_extensions("parameters");
  return response.SerializeAsString();
}

std::string answer_model_metadata(const Gateway& gateway, const std::string& bytes) {
  const auto request = parsed<ModelMetadataRequest>(bytes);
  require_model(gateway, request.name(), request.version());
  ModelMetadataResponse response;
  response.set_name(request.name());
  response.add_versions(kModelVersion);
  response.set_platform(kPlatform);
  describe(kserve_inputs(), *response.mutable_inputs());
  describe(kserve_outputs(), *response.mutable_outputs());
  return response.SerializeAsString();
}

std::string answer_model_config(const Gateway& gateway, const std::string& bytes) {
  const auto request = parsed<ModelConfigRequest>(bytes);
  require_model(gateway, request.name(), request.version());
  ModelConfigResponse response;
  inference::ModelConfig& config = *response.mutable_config();
  config.set_name(request.name());
  config.set_platform(kPlatform);
  config.set_backend(kPlatform);
  config.mutable_model_transaction_policy()->set_decoupled(true);
  for (const TensorSpec& spec : kserve_inputs())
    configure(*config.add_input(), spec).set_optional(spec.optional);
  for (const TensorSpec& spec : kserve_outputs()) configure(*config.add_output(), spec);
  return response.SerializeAsString();
}

}  // namespace

std::vector<Method> kserve_methods() {
  using enum MethodKind;
  const auto* infer = ModelInferRequest::descriptor();
  return {
      {"/inference.GRPCInferenceService/ServerLive", Probe, ServerLiveRequest::descriptor(), answer_live},
      {"/inference.GRPCInferenceService/ServerReady", Probe, ServerReadyRequest::descriptor(), answer_ready},
      {"/inference.GRPCInferenceService/ModelReady", Lookup, ModelReadyRequest::descriptor(),
       answer_model_ready},
      {"/inference.GRPCInferenceService/ServerMetadata", Lookup, ServerMetadataRequest::descriptor(),
       answer_server_metadata},
      {"/inference.GRPCInferenceService/ModelMetadata", Lookup, ModelMetadataRequest::descriptor(),
       answer_model_metadata},
      {"/inference.GRPCInferenceService/ModelConfig", Lookup, ModelConfigRequest::descriptor(),
       answer_model_config},
      {"/inference.GRPCInferenceService/ModelInfer", Generation, infer, nullptr, read_infer},
      {"/inference.GRPCInferenceService/ModelStreamInfer", Stream, infer, nullptr, read_stream_infer},
  };
}

}  // namespace gorgon::rpc
