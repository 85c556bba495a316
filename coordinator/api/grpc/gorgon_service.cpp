#include <fmt/core.h>
#include <gorgon/v1/gorgon.grpc.pb.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/reactors.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/request/validation.h"
#include "coordinator/text/templates/chat_template.h"

namespace gorgon::rpc {
namespace {

using Context = grpc::CallbackServerContext;

// Messages with text are parsed here. Left to gRPC, text that is not UTF-8 would get a bare UNIMPLEMENTED.
using Base = v1::Gorgon::WithRawCallbackMethod_Generate<v1::Gorgon::WithRawCallbackMethod_GenerateStream<
    v1::Gorgon::WithRawCallbackMethod_Tokenize<v1::Gorgon::WithCallbackMethod_Detokenize<
        v1::Gorgon::WithCallbackMethod_GetInfo<v1::Gorgon::Service>>>>>;
using Bytes = grpc::ByteBuffer;

template <class Message>
Message parsed(Bytes bytes) {
  Message message;
  if (!grpc::SerializationTraits<Message>::Deserialize(&bytes, &message).ok()) {
    refuse(fmt::format("the request is not a valid {}; its strings must be UTF-8", message.GetTypeName()));
  }
  return message;
}

template <class Message>
void serialize(const Message& message, Bytes& bytes) {
  bytes.Clear();
  bool owned = false;
  const grpc::Status status = grpc::SerializationTraits<Message>::Serialize(message, &bytes, &owned);
  if (!status.ok()) throw error_of(status);
}

// Reads one GenerateRequest, and writes its responses.
class GenerateCodec {
 public:
  Request read(const Bytes& bytes) {
    const auto message = parsed<v1::GenerateRequest>(bytes);
    wants_prompt_ = message.return_prompt_token_ids() || message.sampling().has_prompt_logprobs();
    return from_message(message);
  }

  void write(Update update, Bytes& bytes) const {
    if (!wants_prompt_) update.prompt_token_ids.clear();
    serialize(to_message(update), bytes);
  }

 private:
  bool wants_prompt_ = false;
};

class StreamCall : public OutboxCall<grpc::ServerWriteReactor<Bytes>> {
 public:
  StreamCall(Gateway& gateway, const Context& context, const Bytes& request) {
    const bool admitted = open(gateway, context, Pace::Streamed, [&](Outbox& box) {
      box.submit(0, codec_.read(request), Pace::Streamed);
      box.seal();
    });
    if (admitted) await_letter();
  }

 private:
  void on_letter(Outbox::Letter letter) override {
    const std::optional<RequestError> error = letter.update.error;
    const grpc::Status status =
        error ? status_of(*error) : attempt([&] { codec_.write(std::move(letter.update), response_); });
    if (!status.ok()) return finish(status);
    StartWrite(&response_);
  }

  void OnWriteDone(bool written) override { after_write(written); }

  GenerateCodec codec_;
  Bytes response_;
};

std::vector<TokenId> tokenize(const EngineInfo& info, const v1::TokenizeRequest& message) {
  if (!message.has_text() && !message.has_chat()) refuse("one of text and chat is required");
  if (message.has_text() && message.text().empty()) return {};
  Request request;
  if (message.has_text()) request.prompt = message.text();
  if (message.has_chat()) request.prompt = from_message(message.chat());
  if (message.has_add_special_tokens()) request.sampling.add_special_tokens = message.add_special_tokens();
  return prompt_tokens(std::move(request), info);
}

std::string detokenize(const EngineInfo& info, const v1::DetokenizeRequest& message) {
  if (info.tokenizer == nullptr) refuse("this model has no tokenizer");
  const std::vector<TokenId> tokens(message.token_ids().begin(), message.token_ids().end());
  check_tokens("token_ids", tokens, info.limits.vocab_size);
  return info.tokenizer->decode(
      tokens, SkipSpecial{!message.has_skip_special_tokens() || message.skip_special_tokens()});
}

// These calls run on the threads that also serve the streams, so one of them may not take long.
void check_text_call_size(const google::protobuf::Message& request) {
  constexpr size_t kMaxBytes = size_t{2} << 20U;
  if (request.ByteSizeLong() > kMaxBytes) {
    refuse(fmt::format("a {} may have at most {} bytes", request.GetTypeName(), kMaxBytes));
  }
}

void describe(const Gateway& gateway, v1::GetInfoResponse& response) {
  const EngineInfo& info = gateway.info();
  response.set_model(gateway.model_name());
  response.set_version(std::string(gorgon_version()));
  response.set_ranks(gateway.options().ranks);
  response.set_device(gateway.options().device);
  response.set_vocab_size(info.limits.vocab_size);
  response.set_context_length(info.context_length);
  response.mutable_end_token_ids()->Add(info.options.end_tokens.begin(), info.options.end_tokens.end());
  response.set_has_tokenizer(info.tokenizer != nullptr);
  response.set_has_chat_template(info.chat_template != nullptr && !info.chat_template->empty());
  response.set_max_batch_size(info.limits.slot_count);
  response.set_max_tree_nodes(static_cast<int>(info.limits.node_chances.size()));

  const SchedulerStats stats = gateway.stats().scheduler;
  v1::GetInfoResponse::Load& load = *response.mutable_load();
  load.set_running_requests(stats.running);
  load.set_waiting_requests(stats.waiting);
  load.set_open_calls(gateway.open_calls());
  load.set_total_pages(stats.pages.total);
  load.set_free_pages(stats.pages.free);
  load.set_cached_pages(stats.pages.cached);
  load.set_used_pages(stats.pages.referenced);
  load.set_tree_nodes(stats.speculation.tree_rows);
}

class GorgonService : public Base {
 public:
  explicit GorgonService(std::shared_ptr<Gateway> gateway) : gateway_(std::move(gateway)) {}

  grpc::ServerUnaryReactor* Generate(Context* context, const Bytes* request, Bytes* response) override {
    const auto codec = std::make_shared<GenerateCodec>();
    return new UnaryCall(
        *gateway_, *context, [&] { return codec->read(*request); },
        [=](Update whole) { codec->write(std::move(whole), *response); });
  }

  grpc::ServerWriteReactor<Bytes>* GenerateStream(Context* context, const Bytes* request) override {
    return new StreamCall(*gateway_, *context, *request);
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const Bytes* request, Bytes* response) override {
    return answer_now(*gateway_, *context, [&] {
      const auto message = parsed<v1::TokenizeRequest>(*request);
      check_text_call_size(message);
      const std::vector<TokenId> tokens = tokenize(gateway_->info(), message);
      v1::TokenizeResponse answer;
      answer.mutable_token_ids()->Add(tokens.begin(), tokens.end());
      serialize(answer, *response);
    });
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return answer_now(*gateway_, *context, [&] {
      check_text_call_size(*request);
      response->set_text(detokenize(gateway_->info(), *request));
    });
  }

  grpc::ServerUnaryReactor* GetInfo(Context* context, const v1::GetInfoRequest* /*request*/,
                                    v1::GetInfoResponse* response) override {
    return answer_now(*gateway_, *context, [&] { describe(*gateway_, *response); });
  }

 private:
  std::shared_ptr<Gateway> gateway_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_gorgon_service(std::shared_ptr<Gateway> gateway) {
  return std::make_unique<GorgonService>(std::move(gateway));
}

}  // namespace gorgon::rpc
