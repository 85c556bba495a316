#include "coordinator/api/grpc/server_call.h"

#include <deque>
#include <mutex>
#include <unordered_map>
#include <utility>

#include <fmt/core.h>
#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>

#include "coordinator/api/grpc/status.h"
#include "coordinator/api/grpc/wire.h"
#include "coordinator/request/validation.h"

namespace gorgon::rpc {
namespace {

using Bytes = grpc::ByteBuffer;
using Context = grpc::CallbackServerContext;

constexpr size_t kMaxLookupBytes = size_t{64} << 10U;
constexpr size_t kHighCompression = 64;
constexpr size_t kExchangeBytes = 2048;  // What a stream keeps in order to answer one request.

std::string_view header(const Context& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  return found == context.client_metadata().end()
             ? ""
             : std::string_view(found->second.data(), found->second.size());
}

std::string take_bytes(Bytes& buffer) {
  std::vector<grpc::Slice> slices;
  if (!buffer.Dump(&slices).ok()) refuse("the request cannot be read");
  std::string bytes;
  bytes.reserve(buffer.Length());
  buffer.Clear();
  for (const grpc::Slice& slice : slices)
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  return bytes;
}

Bytes as_buffer(std::string bytes) {
  auto* owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* text) { delete static_cast<std::string*>(text); }, owned);
  return {&slice, 1};
}

// A call must be finished exactly once, or shutdown hangs. It lives until gRPC and the pool are done with it.
class ServerCall : public grpc::ServerBidiReactor<Bytes, Bytes>,
                   public std::enable_shared_from_this<ServerCall> {
 public:
  ServerCall(std::shared_ptr<Gateway> gateway, const Method& method, Context& context)
      : gateway_(std::move(gateway)),
        method_(method),
        call_(gateway_->begin_call(method.path, header(context, "x-request-id"))) {
    context.AddInitialMetadata("x-request-id", call_->request_id);
  }

  void start(const Context& context) try {
    self_ = shared_from_this();
    if (method_.kind == MethodKind::Probe) return finish(grpc::Status::OK, method_.answer(*gateway_, ""));
    gateway_->require_token(header(context, "authorization"));
    begin();
  } catch (const std::exception& error) {
    finish(note_refusal(error));
  }

 protected:
  virtual void begin() = 0;

  // Counts it, and gives the status for it.
  grpc::Status note_refusal(const std::exception& error) {
    const std::optional<RefusalCause> cause = cause_of(error);
    if (cause) gateway_->count_refusal(*cause);
    const std::lock_guard lock(mutex_);
    refused_ = cause;
    return status_of(error);
  }

  void read_next() {
    const std::lock_guard lock(mutex_);
    if (!finished_) StartRead(&incoming_);
  }

  // The message as protobuf, with the cost of parsing it charged.
  std::string unpack(std::string message, size_t max_bytes, Charge& charge) const {
    if (is_compressed(message)) message = inflated(message, max_bytes, charge);
    charge.resize(parsed_bytes(*method_.input, message));
    return message;
  }

  void finish(const grpc::Status& status, std::optional<std::string> last_message = std::nullopt) {
    {
      const std::lock_guard lock(mutex_);
      finished_ = true;
      if (method_.kind != MethodKind::Probe)
        gateway_->log_call(*call_, name_of(status.error_code()), refused_);
    }
    if (!last_message) return Finish(status);
    outgoing_ = as_buffer(*std::move(last_message));
    StartWriteAndFinish(&outgoing_, {}, status);
  }

  const std::shared_ptr<Gateway> gateway_;
  const Method method_;
  const std::shared_ptr<CallRecord> call_;
  Bytes incoming_;
  Bytes outgoing_;

 private:
  void OnDone() override { const std::shared_ptr<ServerCall> last_owner = std::move(self_); }

  std::shared_ptr<ServerCall> self_;
  std::mutex mutex_;
  bool finished_ = false;
  std::optional<RefusalCause> refused_;
};

class LookupCall : public ServerCall {
 public:
  using ServerCall::ServerCall;

 private:
  void begin() override { read_next(); }

  void OnReadDone(bool received) override try {
    if (!received) throw RequestError(ErrorCode::Cancelled, "the call brought no message");
    if (incoming_.Length() > kMaxLookupBytes) {
      throw Refusal(RefusalCause::TooLarge,
                    fmt::format("the message may have at most {} bytes", kMaxLookupBytes));
    }
    Charge charge(call_->account);
    finish(grpc::Status::OK,
           method_.answer(*gateway_, unpack(take_bytes(incoming_), kMaxLookupBytes, charge)));
  } catch (const std::exception& error) {
    finish(note_refusal(error));
  }
};

// Messages go to the pool, and their answers come from an outbox. One chain of callbacks alone may finish the
// call: outbox, write, outbox, ... All else only seals or closes the outbox.
class OutboxCall : public ServerCall {
 public:
  using ServerCall::ServerCall;

 private:
  struct Answering {
    std::function<std::vector<std::string>(Update)> write;
    std::shared_ptr<Charge> charge;
  };

  bool is_stream() const { return method_.kind == MethodKind::Stream; }

  void begin() override {
    outbox_ = gateway_->open_outbox(call_);
    if (is_stream()) limit_unread();
    read_next();
    await_letter();
  }

  void limit_unread() { outbox_->limit_unread(gateway_->options().max_unread_bytes); }

  void OnCancel() override {
    if (outbox_) outbox_->close({ErrorCode::Cancelled, "the client has gone"});
  }

  void OnReadDone(bool received) override try {
    if (!received)
      return is_stream() ? outbox_->seal()
                         : outbox_->close({ErrorCode::Cancelled, "the call brought no message"});
    const std::shared_ptr<Charge> charge = call_->new_charge();
    charge->resize(incoming_.Length());
    std::string message = take_bytes(incoming_);
    const Lane lane = lane_for(message.size() * (is_compressed(message) ? kHighCompression : 1));
    gateway_->pool().post(lane,
                          [self = shared_from_this(), this, charge, bytes = std::move(message)]() mutable {
                            on_message(std::move(bytes), *charge);
                          });
  } catch (const std::exception& error) {
    incoming_.Clear();
    refuse_call(error);
  }

  void on_message(std::string message, Charge& charge) try {
    if (outbox_->close_reason()) return;
    message = unpack(std::move(message), gateway_->options().max_message_bytes, charge);
    if (method_.kind == MethodKind::Text) {
      std::string answer = method_.answer(*gateway_, message);
      const std::lock_guard lock(mutex_);
      text_answer_ = std::move(answer);
    } else {
      Exchange exchange = method_.read(*gateway_, message);
      std::string().swap(message);
      charge.resize(0);
      submit(std::move(exchange));
    }
    is_stream() ? read_next() : outbox_->seal();
  } catch (const std::exception& error) {
    refuse_call(error);
  }

  void submit(Exchange exchange) {
    const size_t tag = ++requests_read_;
    const std::shared_ptr<Charge> charge = call_->new_charge();
    charge->resize(kExchangeBytes);
    {
      const std::lock_guard lock(mutex_);
      answering_[tag] = {std::move(exchange.write), charge};
    }
    if (!is_stream() && exchange.pace == Pace::Streamed) limit_unread();
    try {
      if (exchange.refusal) std::rethrow_exception(exchange.refusal);
      outbox_->submit(tag, std::move(exchange.request), exchange.pace);
    } catch (const std::exception& error) {
      if (!is_stream()) throw;
      outbox_->post_error(tag, error_of(note_refusal(error)));
    }
  }

  void refuse_call(const std::exception& error) {
    const grpc::Status status = note_refusal(error);
    {
      const std::lock_guard lock(mutex_);
      refusal_ = status;
    }
    outbox_->close(error_of(status));
  }

  void await_letter() {
    outbox_->next([this](std::optional<Outbox::Letter> letter) {
      if (!letter) return on_end();
      if (letter->update.error && !is_stream()) return finish(status_of(*letter->update.error));
      // This may be the engine's output thread, which every call waits for.
      if (lane_for(letter->charge->bytes()) == Lane::Quick) return on_letter(*std::move(letter));
      gateway_->pool().post(Lane::Slow,
                            [self = shared_from_this(), this, large = *std::move(letter)]() mutable {
                              on_letter(std::move(large));
                            });
    });
  }

  void on_end() {
    std::unique_lock lock(mutex_);
    const std::optional<grpc::Status> refusal = refusal_;
    std::optional<std::string> answer = std::move(text_answer_);
    lock.unlock();
    if (refusal) return finish(*refusal);
    if (const std::optional<RequestError> reason = outbox_->close_reason()) return finish(status_of(*reason));
    if (answer || is_stream()) return finish(grpc::Status::OK, std::move(answer));
    finish({grpc::UNAVAILABLE, "the server is stopping"});
  }

  void on_letter(Outbox::Letter letter) {
    const bool last = letter.update.last;
    std::unique_lock lock(mutex_);
    const Answering& answering = answering_.at(letter.tag);
    lock.unlock();
    try {
      // Its messages are half as large again as the update.
      letter.charge->resize(letter.charge->bytes() * 5 / 2, Claim::Answer);
      for (std::string& message : answering.write(std::move(letter.update)))
        unsent_.push_back(std::move(message));
    } catch (const std::exception& error) {
      return finish(status_of(error));
    }
    size_t bytes = 0;
    for (const std::string& message : unsent_) bytes += message.size();
    unsent_charge_ = std::move(letter.charge);
    unsent_charge_->resize(std::min(bytes, unsent_charge_->bytes()));
    if (last) {
      lock.lock();
      answering_.erase(letter.tag);
      lock.unlock();
    }
    last && !is_stream() ? finish(grpc::Status::OK, std::move(unsent_.front())) : write_next();
  }

  void write_next() {
    outgoing_ = as_buffer(std::move(unsent_.front()));
    unsent_.pop_front();
    StartWrite(&outgoing_);
  }

  void OnWriteDone(bool written) override {
    if (written && !unsent_.empty()) return write_next();
    outgoing_.Clear();
    unsent_.clear();
    unsent_charge_.reset();
    if (!written) OnCancel();
    await_letter();
  }

  std::shared_ptr<Outbox> outbox_;
  size_t requests_read_ = 0;
  std::deque<std::string> unsent_;
  std::shared_ptr<Charge> unsent_charge_;

  std::mutex mutex_;  // Reads and writes run side by side, and share what follows.
  std::unordered_map<size_t, Answering> answering_;
  std::optional<std::string> text_answer_;
  std::optional<grpc::Status> refusal_;
};

class TableService : public grpc::Service {
 public:
  TableService(const std::shared_ptr<Gateway>& gateway, const std::vector<Method>& methods) {
    using grpc::internal::RpcServiceMethod;
    for (int index = 0; const Method& method : methods) {
      AddMethod(new RpcServiceMethod(method.path, RpcServiceMethod::BIDI_STREAMING, nullptr));
      MarkMethodRawCallback(
          index++, new grpc::internal::CallbackBidiHandler<Bytes, Bytes>([gateway, method](Context* context) {
            std::shared_ptr<ServerCall> call;
            if (method.kind == MethodKind::Probe || method.kind == MethodKind::Lookup) {
              call = std::make_shared<LookupCall>(gateway, method, *context);
            } else {
              call = std::make_shared<OutboxCall>(gateway, method, *context);
            }
            call->start(*context);
            return call.get();
          }));
    }
  }
};

}  // namespace

std::unique_ptr<grpc::Service> make_service(const std::shared_ptr<Gateway>& gateway,
                                            const std::vector<Method>& methods) {
  return std::make_unique<TableService>(gateway, methods);
}

}  // namespace gorgon::rpc
