#pragma once

#include <functional>
#include <memory>
#include <utility>

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/grpc/status.h"

// What the services' calls have in common. A call must be finished exactly once, or shutdown hangs. So one
// chain of callbacks alone may finish it: outbox, write, outbox, ... Cancelling only closes the outbox.
namespace gorgon::rpc {

// A refusal that has no ErrorCode, since only gRPC knows it.
class StatusError : public RequestError {
 public:
  StatusError(grpc::StatusCode code, const std::string& message)
      : RequestError(ErrorCode::InvalidArgument, message), status_code_(code) {}
  grpc::StatusCode status_code() const { return status_code_; }

 private:
  grpc::StatusCode status_code_;
};

// Runs `work` and turns what it throws into a status.
template <class Work>
grpc::Status attempt(Work&& work) {
  try {
    work();
    return grpc::Status::OK;
  } catch (const StatusError& error) {
    return {error.status_code(), error.what()};
  } catch (const std::exception& error) {
    return status_of(error);
  }
}

inline void require_token(const Gateway& gateway, const grpc::CallbackServerContext& context) {
  const auto& metadata = context.client_metadata();
  const auto found = metadata.find("authorization");
  if (!gateway.admits(
          found == metadata.end() ? "" : std::string_view(found->second.data(), found->second.size()))) {
    throw StatusError(grpc::UNAUTHENTICATED, std::string(kTokenRefusal));
  }
}

inline grpc::ServerUnaryReactor* finish_now(grpc::CallbackServerContext& context,
                                            const grpc::Status& status) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  reactor->Finish(status);
  return reactor;
}

// For a call that needs the token, but not the engine's time.
inline grpc::ServerUnaryReactor* answer_now(const Gateway& gateway, grpc::CallbackServerContext& context,
                                            const std::function<void()>& answer) {
  return finish_now(context, attempt([&] {
                      require_token(gateway, context);
                      answer();
                    }));
}

// A call whose output comes from an outbox. It deletes itself.
template <class Reactor>
class OutboxCall : public Reactor {
 public:
  void OnCancel() override { abandon(); }
  void OnDone() override { delete this; }

 protected:
  // Admits the call and lets `start` submit to the outbox. False if the call was refused, and is finished.
  bool open(Gateway& gateway, const grpc::CallbackServerContext& context, Pace pace,
            const std::function<void(Outbox&)>& start) {
    const grpc::Status status = attempt([&] {
      require_token(gateway, context);
      outbox_ = gateway.open_call(pace);
      start(*outbox_);
    });
    if (!status.ok()) finish(status);
    return status.ok();
  }

  void await_letter() {
    outbox_->next([this](std::optional<Outbox::Letter> letter) {
      if (letter) return on_letter(std::move(*letter));
      const std::optional<RequestError> reason = outbox_->close_reason();
      finish(reason ? status_of(*reason) : grpc::Status::OK);
    });
  }

  void after_write(bool written) {
    if (!written) abandon();
    await_letter();
  }

  Outbox& outbox() { return *outbox_; }

  // Must lead to one call of await_letter(), after_write() or finish().
  virtual void on_letter(Outbox::Letter letter) = 0;
  // The object may be gone once this has been called.
  virtual void finish(const grpc::Status& status) { this->Finish(status); }

 private:
  void abandon() {
    if (outbox_) outbox_->close({ErrorCode::Cancelled, "the client has gone"});
  }

  std::shared_ptr<Outbox> outbox_;
};

// One request, answered whole.
class UnaryCall : public OutboxCall<grpc::ServerUnaryReactor> {
 public:
  // `read` throws RequestError to refuse the call. `write` fills the response.
  UnaryCall(Gateway& gateway, const grpc::CallbackServerContext& context,
            const std::function<Request()>& read, std::function<void(Update)> write)
      : write_(std::move(write)) {
    if (open(gateway, context, Pace::Whole, [&](Outbox& box) { box.submit(0, read(), Pace::Whole); })) {
      await_letter();
    }
  }

 private:
  void on_letter(Outbox::Letter letter) override {
    const std::optional<RequestError> error = letter.update.error;
    finish(error ? status_of(*error) : attempt([&] { write_(std::move(letter.update)); }));
  }

  std::function<void(Update)> write_;
};

}  // namespace gorgon::rpc
