#include "coordinator/api/grpc/client.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include <fmt/core.h>
#include <gorgon/v1/gorgon.grpc.pb.h>
#include <grpcpp/alarm.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/runtime.h"
#include "coordinator/api/grpc/status.h"
#include "coordinator/text/tokenizer/tokenizer_data.h"
#include "core/io/log.h"

namespace gorgon::rpc {
namespace {

constexpr std::chrono::seconds kQuickCallTimeout{30};
constexpr std::chrono::milliseconds kFirstPause{10};
constexpr std::chrono::milliseconds kLongestPause{500};

std::chrono::milliseconds longer(std::chrono::milliseconds pause) {
  return std::clamp(2 * pause, kFirstPause, kLongestPause);
}

// A request that is too large gets the same code, and would be refused for ever.
bool is_full(const grpc::Status& status) {
  const std::string message = status.error_message();
  return status.error_code() == grpc::RESOURCE_EXHAUSTED &&
         (message.starts_with("the queue is full") || message.starts_with("the server has"));
}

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
  WhenFull when_full = WhenFull::Fail;
  std::once_flag told_of_waiting;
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

  bool waits_after(const grpc::Status& status) {
    if (when_full == WhenFull::Fail || !is_full(status)) return false;
    std::call_once(told_of_waiting, [&] { log::info("waiting for room, since " + status.error_message()); });
    return true;
  }

  RequestError explain(const grpc::Status& status) const {
    if (status.error_code() == grpc::UNIMPLEMENTED) {
      return {ErrorCode::Internal,
              options.address + " is not a Gorgon server of this version or a later one"};
    }
    if (status.error_code() != grpc::UNAVAILABLE) return error_of(status);
    return {ErrorCode::Unavailable,
            fmt::format("{} is unavailable: {}", options.address, status.error_message())};
  }

  template <class Question, class Answer>
  Answer ask(grpc::Status (v1::Gorgon::Stub::*method)(grpc::ClientContext*, const Question&, Answer*),
             const Question& question) {
    for (std::chrono::milliseconds pause = kFirstPause;; pause = longer(pause)) {
      grpc::ClientContext context;
      sign(context);
      context.set_deadline(std::chrono::system_clock::now() + kQuickCallTimeout);
      Answer answer;
      const grpc::Status status = (*stub.*method)(&context, question, &answer);
      if (status.ok()) return answer;
      if (!waits_after(status)) throw explain(status);
      std::this_thread::sleep_for(pause);
    }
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

  bool is_wanted = true;  // Under the client's mutex.

 private:
  void OnReadDone(bool received) override {
    if (!received) return;
    has_begun_ = true;
    Update update = from_message(response_);
    if (update.last) {
      last_ = std::move(update);  // It waits for the status.
    } else {
      deliver(std::move(update));
    }
    StartRead(&response_);
  }

  // A context serves one call, so another object takes this one's place. If that works, this one is gone.
  bool try_again() {
    std::unique_lock lock(client_.mutex);
    if (!is_wanted) return false;
    const RequestId id = id_;
    auto successor = std::make_shared<Call>(client_, std::move(request_), std::move(handler_));
    Call& next = *successor;
    next.pause_ = longer(pause_);
    std::shared_ptr<Call> ended = std::exchange(client_.calls.at(id), std::move(successor));
    lock.unlock();
    ended.reset();
    next.alarm_.Set(std::chrono::system_clock::now() + next.pause_,
                    [&next, id](bool /*expired*/) { next.start(id); });
    return true;
  }

  void OnDone(const grpc::Status& status) override {
    if (!has_begun_ && client_.waits_after(status) && try_again()) return;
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
  bool has_begun_ = false;
  std::chrono::milliseconds pause_{0};  // Before this attempt.
  grpc::Alarm alarm_;
};

Client::Client(ClientOptions options, WhenFull when_full) : state_(std::make_unique<State>()) {
  state_->stub = v1::Gorgon::NewStub(connect(options));
  state_->options = std::move(options);
  state_->when_full = when_full;
}

Client::~Client() {
  std::unique_lock lock(state_->mutex);
  // Handlers may submit more meanwhile.
  while (!state_->calls.empty()) {
    std::vector<RequestId> open;
    for (const auto& [id, call] : state_->calls) open.push_back(id);
    lock.unlock();
    for (const RequestId id : open) cancel(id);
    lock.lock();
    state_->call_released.wait(lock, [&] { return !state_->calls.contains(open.back()); });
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
  call->is_wanted = false;
  lock.unlock();
  call->cancel();
}

ServerInfo Client::info() {
  const v1::GetInfoResponse info = state_->ask(&v1::Gorgon::Stub::GetInfo, v1::GetInfoRequest());
  return {info.model(),
          info.device(),
          info.ranks(),
          info.vocab_size(),
          info.context_length(),
          info.has_tokenizer(),
          info.has_chat_template(),
          info.max_batch_size(),
          info.max_tree_nodes() > 1 && !info.fixed_tree()};
}

Tokenizer Client::decoder() {
  const v1::GetVocabularyResponse answer =
      state_->ask(&v1::Gorgon::Stub::GetVocabulary, v1::GetVocabularyRequest());
  TokenizerData data;
  data.token_bytes.assign(answer.token_bytes().begin(), answer.token_bytes().end());
  for (const TokenId token : answer.special_token_ids()) {
    const std::string& spelling = data.token_bytes.at(token);
    data.added_tokens.push_back({.id = token, .content = spelling, .special = true});
  }
  data.strips_leading_space = answer.strips_leading_space();
  return Tokenizer(std::move(data));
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
