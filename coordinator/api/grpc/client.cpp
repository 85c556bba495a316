#include "coordinator/api/grpc/client.h"

#include <condition_variable>
#include <map>
#include <mutex>

#include <fmt/core.h>
#include <gorgon/v1/gorgon.grpc.pb.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/runtime.h"
#include "coordinator/api/grpc/status.h"

namespace gorgon::rpc {
namespace {

constexpr std::chrono::seconds kQuickCallTimeout{30};

std::shared_ptr<grpc::Channel> connect(const ClientOptions& options) {
  start_runtime();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // On clusters, http_proxy is set for downloads and cannot reach the nodes.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Without pings, a stream from a node that has vanished would wait for ever.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  grpc::SslCredentialsOptions tls;
  tls.pem_root_certs = options.trusted_certificates;
  return grpc::CreateCustomChannel(
      options.address, options.tls ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      arguments);
}

}  // namespace

struct Client::State {
  ClientOptions options;
  std::unique_ptr<v1::Gorgon::Stub> stub;
  std::mutex handler_mutex;  // gRPC has several threads; a Service runs one handler at a time.
  std::mutex mutex;
  std::condition_variable call_released;
  std::map<RequestId, std::shared_ptr<Call>> calls;
  uint64_t submitted = 0;
  uint64_t released = 0;

  // A call holds the channel, and gRPC aborts if one of its own threads lets go of that last. So a call
  // counts as released only once it is gone.
  void release(RequestId id) {
    std::unique_lock lock(mutex);
    std::shared_ptr<Call> call = std::move(calls.extract(id).mapped());
    lock.unlock();
    call.reset();
    lock.lock();
    ++released;
    call_released.notify_all();
  }

  void sign(grpc::ClientContext& context) const {
    if (!options.token.empty()) context.AddMetadata("authorization", "Bearer " + options.token);
  }

  RequestError explain(const grpc::Status& status) const {
    if (status.error_code() != grpc::UNAVAILABLE) return error_of(status);
    return {ErrorCode::Unavailable,
            fmt::format("{} is unavailable: {}", options.address, status.error_message())};
  }

  template <class Question, class Answer>
  Answer ask(grpc::Status (v1::Gorgon::Stub::*method)(grpc::ClientContext*, const Question&, Answer*),
             const Question& question) const {
    grpc::ClientContext context;
    sign(context);
    context.set_deadline(std::chrono::system_clock::now() + kQuickCallTimeout);
    Answer answer;
    const grpc::Status status = (*stub.*method)(&context, question, &answer);
    if (!status.ok()) throw explain(status);
    return answer;
  }
};

class Client::Call : public grpc::ClientReadReactor<v1::GenerateResponse> {
 public:
  Call(State& client, v1::GenerateRequest request, UpdateHandler handler)
      : client_(client), request_(std::move(request)), handler_(std::move(handler)) {}

  void start(RequestId id) {
    id_ = id;
    client_.sign(context_);
    client_.stub->async()->GenerateStream(&context_, &request_, this);
    StartRead(&response_);
    StartCall();
  }

  void cancel() { context_.TryCancel(); }

 private:
  void OnReadDone(bool received) override {
    if (!received) return;
    Update update = from_message(response_);
    if (update.last) {
      last_ = std::move(update);  // It waits for the status.
    } else {
      deliver(std::move(update));
    }
    StartRead(&response_);
  }

  void OnDone(const grpc::Status& status) override {
    if (!last_.last) {
      last_.error = status.ok()
                        ? RequestError(ErrorCode::Internal, "the stream ended without its last message")
                        : client_.explain(status);
      last_.last = true;
    }
    deliver(std::move(last_));
    handler_ = nullptr;
    client_.release(id_);
  }

  void deliver(Update update) {
    const std::lock_guard lock(client_.handler_mutex);
    handler_(std::move(update));
  }

  State& client_;
  RequestId id_{};
  grpc::ClientContext context_;
  v1::GenerateRequest request_;
  v1::GenerateResponse response_;
  UpdateHandler handler_;
  Update last_;
};

Client::Client(ClientOptions options) : state_(std::make_unique<State>()) {
  state_->stub = v1::Gorgon::NewStub(connect(options));
  state_->options = std::move(options);
}

Client::~Client() {
  std::unique_lock lock(state_->mutex);
  while (!state_->calls.empty()) {
    const RequestId id = state_->calls.begin()->first;
    lock.unlock();
    cancel(id);
    lock.lock();
    state_->call_released.wait(lock, [&] { return !state_->calls.contains(id); });
  }
  state_->call_released.wait(lock, [&] { return state_->released == state_->submitted; });
}

RequestId Client::submit(Request request, UpdateHandler handler) {
  const auto call = std::make_shared<Call>(*state_, to_message(request), std::move(handler));
  std::unique_lock lock(state_->mutex);
  const RequestId id{++state_->submitted};
  state_->calls.emplace(id, call);
  lock.unlock();
  call->start(id);
  return id;
}

void Client::cancel(RequestId id) {
  std::unique_lock lock(state_->mutex);
  const auto found = state_->calls.find(id);
  if (found == state_->calls.end()) return;
  const std::shared_ptr<Call> call = found->second;
  lock.unlock();
  call->cancel();
}

ServerInfo Client::info() {
  const v1::GetInfoResponse info = state_->ask(&v1::Gorgon::Stub::GetInfo, v1::GetInfoRequest());
  return {info.model(),      info.device(),         info.ranks(),
          info.vocab_size(), info.context_length(), info.has_tokenizer()};
}

std::vector<TokenId> Client::tokenize(const Request& request) {
  if (const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt)) return *tokens;
  const v1::GenerateRequest source = to_message(request);
  v1::TokenizeRequest question;
  if (source.has_chat()) {
    *question.mutable_chat() = source.chat();
  } else {
    question.set_text(source.prompt());
  }
  if (source.sampling().has_add_special_tokens())
    question.set_add_special_tokens(source.sampling().add_special_tokens());
  *question.mutable_sampling() = source.sampling();
  const v1::TokenizeResponse answer = state_->ask(&v1::Gorgon::Stub::Tokenize, question);
  return {answer.token_ids().begin(), answer.token_ids().end()};
}

}  // namespace gorgon::rpc
