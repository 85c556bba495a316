#include <atomic>

#include <fmt/core.h>
#include <grpcpp/alarm.h>

#include "coordinator/api/grpc/server_call.h"

namespace gorgon::rpc {
namespace {

constexpr size_t kMaxBytes = size_t{64} << 10U;
constexpr std::chrono::milliseconds kWatchInterval{50};
constexpr int kMostLastingCalls = 1024;

std::atomic<int> lasting_calls{0};

// A call that needs neither the pool's time nor the engine's.
class LookupCall : public ServerCall {
 public:
  using ServerCall::ServerCall;
  ~LookupCall() override { lasting_calls -= lasts() ? 1 : 0; }

 private:
  bool lasts() const { return method_.kind == MethodKind::Dialogue || method_.kind == MethodKind::Watch; }

  void begin(std::string_view authorization) override {
    // Anybody may open these, so they do not count against --max-open-calls.
    if (lasts() && ++lasting_calls > kMostLastingCalls) {
      throw RequestError(ErrorCode::ResourceExhausted,
                         fmt::format("{} calls watch health or use reflection", kMostLastingCalls));
    }
    if (method_.kind == MethodKind::Lookup) gateway_->require_token(authorization);
    const bool is_read =
        method_.kind == MethodKind::Dialogue || bears_token(authorization, gateway_->options().token);
    is_read ? read_next() : answer();
  }

  void OnReadDone(bool received) override try {
    if (!received && method_.kind == MethodKind::Dialogue) return finish(grpc::Status::OK);
    if (!received) throw RequestError(ErrorCode::Cancelled, "the call brought no message");
    if (incoming_bytes() > kMaxBytes) {
      throw Refusal(RefusalCause::TooLarge, fmt::format("the message may have at most {} bytes", kMaxBytes));
    }
    message_ = unpack(take_incoming(), kMaxBytes, charge_);
    answer();
  } catch (const std::exception& error) {
    drop_incoming();
    finish(note_refusal(error));
  }

  void answer() {
    latest_ = method_.answer(*gateway_, message_);
    lasts() ? write(latest_) : finish(grpc::Status::OK, latest_);
  }

  void OnWriteDone(bool written) override {
    if (!written) return finish(grpc::Status::CANCELLED);
    method_.kind == MethodKind::Watch ? watch() : read_next();
  }

  void OnCancel() override { cancelled_ = true; }

  void watch() {
    if (cancelled_) return finish(grpc::Status::CANCELLED);
    if (method_.answer(*gateway_, message_) != latest_) return answer();
    alarm_ = std::make_unique<grpc::Alarm>();
    alarm_->Set(std::chrono::system_clock::now() + kWatchInterval, [this](bool /*expired*/) { watch(); });
  }

  Charge charge_{call_->account};
  std::string message_;
  std::string latest_;
  std::atomic<bool> cancelled_{false};
  std::unique_ptr<grpc::Alarm> alarm_;
};

}  // namespace

std::shared_ptr<ServerCall> make_lookup_call(std::shared_ptr<Gateway> gateway, const Method& method,
                                             grpc::CallbackServerContext& context) {
  return std::make_shared<LookupCall>(std::move(gateway), method, context);
}

}  // namespace gorgon::rpc
