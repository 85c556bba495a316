#include <algorithm>
#include <array>
#include <deque>
#include <mutex>
#include <unordered_map>

#include <fmt/core.h>
#include <inference/kserve.grpc.pb.h>

#include "coordinator/api/grpc/reactors.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/api/kserve/kserve_model.h"
#include "coordinator/request/request_json.h"

namespace gorgon::rpc {
namespace {

using namespace inference;
using Context = grpc::CallbackServerContext;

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
  throw StatusError(
      grpc::NOT_FOUND,
      fmt::format("no model {} of version {} is served; '{}' of version '{}' is", quoted_excerpt(name),
                  quoted_excerpt(version.empty() ? kModelVersion : version), gateway.model_name(),
                  kModelVersion));
}

InferCall admit(const Gateway& gateway, const ModelInferRequest& message) {
  require_model(gateway, message.model_name(), message.model_version());
  if (message.id().size() > kMaxIdBytes) refuse(fmt::format("id may have at most {} bytes", kMaxIdBytes));
  return read_infer_request(message);
}

ModelStreamInferResponse streamed(ModelInferResponse response, bool is_final) {
  (*response.mutable_parameters())["triton_final_response"].set_bool_param(is_final);
  ModelStreamInferResponse wrapped;
  *wrapped.mutable_infer_response() = std::move(response);
  return wrapped;
}

// Several clients discard a stream's flagged message, so its text comes in the message before.
std::deque<ModelStreamInferResponse> stream_messages(InferFormat& format, const Update& update) {
  if (update.error) {
    ModelStreamInferResponse failure = streamed(empty_infer_response(format), true);
    failure.set_error_message(update.error->what());
    return {failure};
  }
  const bool only_message = !format.stream && !format.empty_final_response;
  std::deque messages{streamed(infer_response(format, update), only_message)};
  format.prefix.clear();
  if (update.last && !only_message) {
    // A client that has not asked for an empty response expects every one to have its outputs.
    messages.push_back(streamed(
        format.empty_final_response ? empty_infer_response(format) : infer_response(format, {}), true));
  }
  return messages;
}

// One stream, carrying any number of requests. A bad request fails alone.
class InferStream : public OutboxCall<grpc::ServerBidiReactor<ModelInferRequest, ModelStreamInferResponse>> {
 public:
  InferStream(Gateway& gateway, const Context& context) : gateway_(gateway) {
    if (!open(gateway, context, Pace::Streamed, [](Outbox& /*box*/) {})) return;
    StartRead(&incoming_);
    await_letter();
  }

 private:
  void OnReadDone(bool received) override {
    if (!received) return outbox().seal();
    start_request(++requests_read_);
    const std::lock_guard lock(mutex_);
    if (!finished_ && !outbox().close_reason()) StartRead(&incoming_);
  }

  void start_request(size_t tag) {
    try {
      InferCall call = admit(gateway_, incoming_);
      const Pace pace{call.format.stream};
      remember(tag, std::move(call.format));
      outbox().submit(tag, std::move(call.request), pace);
    } catch (const std::exception& error) {
      InferFormat format;
      if (incoming_.id().size() <= kMaxIdBytes) format.id = incoming_.id();
      format.model_name = gateway_.model_name();
      remember(tag, std::move(format));
      outbox().post_error(tag, error_of(status_of(error)));
    }
  }

  void remember(size_t tag, InferFormat format) {
    const std::lock_guard lock(mutex_);
    formats_[tag] = std::move(format);
  }

  void on_letter(Outbox::Letter letter) override {
    {
      const std::lock_guard lock(mutex_);
      outgoing_ = stream_messages(formats_.at(letter.tag), letter.update);
      if (letter.update.last) formats_.erase(letter.tag);
    }
    StartWrite(&outgoing_.front());
  }

  void OnWriteDone(bool written) override {
    outgoing_.pop_front();
    if (written && !outgoing_.empty()) return StartWrite(&outgoing_.front());
    after_write(written);
  }

  void finish(const grpc::Status& status) override {
    {
      const std::lock_guard lock(mutex_);
      finished_ = true;
    }
    Finish(status);
  }

  Gateway& gateway_;
  ModelInferRequest incoming_;
  size_t requests_read_ = 0;
  std::deque<ModelStreamInferResponse> outgoing_;
  std::mutex mutex_;  // Reads and writes run side by side, and share what follows.
  std::unordered_map<size_t, InferFormat> formats_;
  bool finished_ = false;
};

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

class KServeService : public GRPCInferenceService::CallbackService {
 public:
  explicit KServeService(std::shared_ptr<Gateway> gateway) : gateway_(std::move(gateway)) {}

  // Like every health probe, these two need no token.
  grpc::ServerUnaryReactor* ServerLive(Context* context, const ServerLiveRequest* /*request*/,
                                       ServerLiveResponse* response) override {
    response->set_live(true);
    return finish_now(*context, grpc::Status::OK);
  }

  grpc::ServerUnaryReactor* ServerReady(Context* context, const ServerReadyRequest* /*request*/,
                                        ServerReadyResponse* response) override {
    response->set_ready(gateway_->serving());
    return finish_now(*context, grpc::Status::OK);
  }

  grpc::ServerUnaryReactor* ModelReady(Context* context, const ModelReadyRequest* request,
                                       ModelReadyResponse* response) override {
    return answer_now(*gateway_, *context, [&] {
      response->set_ready(gateway_->serving() && is_served(*gateway_, request->name(), request->version()));
    });
  }

  grpc::ServerUnaryReactor* ServerMetadata(Context* context, const ServerMetadataRequest* /*request*/,
                                           ServerMetadataResponse* response) override {
    return answer_now(*gateway_, *context, [&] {
      response->set_name(kPlatform);
      response->set_version(std::string(gorgon_version()));
      response->add_extensions("model_configuration");
      response->add_extensions("parameters");
    });
  }

  grpc::ServerUnaryReactor* ModelMetadata(Context* context, const ModelMetadataRequest* request,
                                          ModelMetadataResponse* response) override {
    return answer_now(*gateway_, *context, [&] {
      require_model(*gateway_, request->name(), request->version());
      response->set_name(request->name());
      response->add_versions(kModelVersion);
      response->set_platform(kPlatform);
      describe(kserve_inputs(), *response->mutable_inputs());
      describe(kserve_outputs(), *response->mutable_outputs());
    });
  }

  grpc::ServerUnaryReactor* ModelConfig(Context* context, const ModelConfigRequest* request,
                                        ModelConfigResponse* response) override {
    return answer_now(*gateway_, *context, [&] {
      require_model(*gateway_, request->name(), request->version());
      inference::ModelConfig& config = *response->mutable_config();
      config.set_name(request->name());
      config.set_platform(kPlatform);
      config.set_backend(kPlatform);
      config.mutable_model_transaction_policy()->set_decoupled(true);
      for (const TensorSpec& spec : kserve_inputs())
        configure(*config.add_input(), spec).set_optional(spec.optional);
      for (const TensorSpec& spec : kserve_outputs()) configure(*config.add_output(), spec);
    });
  }

  grpc::ServerUnaryReactor* ModelInfer(Context* context, const ModelInferRequest* request,
                                       ModelInferResponse* response) override {
    const auto format = std::make_shared<InferFormat>();
    const auto read = [&] {
      InferCall call = admit(*gateway_, *request);
      *format = std::move(call.format);
      return std::move(call.request);
    };
    return new UnaryCall(*gateway_, *context, read,
                         [=](const Update& whole) { *response = infer_response(*format, whole); });
  }

  grpc::ServerBidiReactor<ModelInferRequest, ModelStreamInferResponse>* ModelStreamInfer(
      Context* context) override {
    return new InferStream(*gateway_, *context);
  }

 private:
  std::shared_ptr<Gateway> gateway_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_kserve_service(std::shared_ptr<Gateway> gateway) {
  return std::make_unique<KServeService>(std::move(gateway));
}

}  // namespace gorgon::rpc
