#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/api/gateway/access.h"
#include "coordinator/api/gateway/outbox.h"
#include "coordinator/engine.h"

namespace gorgon {

std::string_view gorgon_version();

inline constexpr std::string_view kTokenRefusal = "the bearer token is missing or wrong";

struct GatewayOptions {
  std::string token;  // Empty: none is asked for.
  std::optional<TlsIdentity> tls;
  int max_message_bytes = 32 << 20;
  int max_unread_bytes = 8 << 20;
  int max_open_calls = 8192;
  int ranks = 1;  // These two are only reported.
  std::string device;
};

// What all listeners share: the engine, the rules of access, the limits and the open calls. Thread-safe.
class Gateway {
 public:
  // The engine must live until stop() has returned and the listeners have stopped.
  Gateway(Engine& engine, GatewayOptions options);

  const GatewayOptions& options() const { return options_; }
  const EngineInfo& info() const { return info_; }
  const std::string& model_name() const { return info_.options.model_name; }
  bool serving() const { return engine_.health() == EngineHealth::Serving; }
  EngineStats stats() const { return engine_.stats(); }

  bool admits(std::string_view authorization) const { return bears_token(authorization, options_.token); }

  // The call is open until its outbox is destroyed. A call that answers all at once, at the pace Whole,
  // has no reader that could lag, so its output is not capped. Throws RequestError.
  std::shared_ptr<Outbox> open_call(Pace pace);
  int open_calls() const;

  // Once the engine has ended its requests: refuses new calls, gives clients this long to read the rest of
  // their output, and closes the calls that are left.
  void stop(std::chrono::milliseconds grace);

 private:
  struct Calls;

  Engine& engine_;
  const EngineInfo info_;
  const GatewayOptions options_;
  const std::shared_ptr<Calls> calls_;  // Shared with the outboxes, which may outlive this object.
};

}  // namespace gorgon
