#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/api/gateway/access.h"
#include "coordinator/api/gateway/idle_connections.h"
#include "coordinator/api/gateway/outbox.h"
#include "coordinator/api/gateway/refusal.h"
#include "coordinator/api/gateway/work_pool.h"
#include "coordinator/engine.h"

namespace gorgon {

std::string_view gorgon_version();

struct GatewayOptions {
  std::string token;  // Empty: none is asked for.
  std::optional<TlsIdentity> tls;
  int max_message_bytes = 32 << 20;
  int max_unread_bytes = 8 << 20;
  int max_open_calls = 8192;
  int64_t max_request_memory = int64_t{512} << 20U;
  bool log_requests = false;
  std::vector<std::string> allowed_origins = {};
};

// Only reported.
struct Deployment {
  int ranks = 1;
  std::string device;
};

struct GatewayStats {
  int open_calls = 0;
  size_t memory_used = 0;
  size_t memory_capacity = 0;
  int64_t dropped_connections = 0;
  std::array<int64_t, kRefusalCauseNames.size()> refusals{};
};

// What all listeners share: the engine, the rules of access, the limits and the open calls. Thread-safe.
class Gateway {
 public:
  explicit Gateway(GatewayOptions options);

  // The engine must live until stop() has returned and the listeners have stopped.
  void attach(Engine& engine, Deployment deployment);
  bool is_loading() const { return engine_ == nullptr; }

  // These need the engine.
  const Deployment& deployment() const { return deployment_; }
  const EngineInfo& info() const { return info_; }
  const std::string& model_name() const { return info_.options.model_name; }
  bool serving() const;
  EngineStats engine_stats() const { return engine_.load()->stats(); }

  const GatewayOptions& options() const { return options_; }
  GatewayStats stats() const;
  WorkPool& pool() { return pool_; }
  IdleConnections& idle_connections() { return idle_connections_; }

  // Throws Refusal.
  void require_token(std::string_view authorization) const;

  // `offered_id` is the client's X-Request-Id, if it sent one.
  std::shared_ptr<CallRecord> begin_call(std::string route, std::string_view offered_id);

  // For a call that takes the pool's or the engine's time. It is open until its outbox is destroyed.
  // Throws RequestError.
  std::shared_ptr<Outbox> open_outbox(std::shared_ptr<CallRecord> call);

  void count_refusal(RefusalCause cause) { ++refusals_[static_cast<size_t>(cause)]; }
  void count_dropped_connections(size_t count);

  // Writes the call's line, under --log-requests. `status` is as its protocol spells it.
  void log_call(const CallRecord& call, std::string_view status, std::optional<RefusalCause> refused) const;

  // Once the engine has ended its requests: refuses new calls, gives clients this long to read the rest of
  // their output, and closes the calls that are left.
  void stop(std::chrono::milliseconds grace);

 private:
  struct Calls;

  const GatewayOptions options_;
  EngineInfo info_;
  Deployment deployment_;
  std::atomic<Engine*> engine_{nullptr};  // Set after those two.
  // These two are shared with what may outlive this object.
  const std::shared_ptr<Calls> calls_;
  const std::shared_ptr<MemoryBudget> budget_;
  std::atomic<uint64_t> calls_begun_{0};
  std::atomic<int64_t> dropped_connections_{0};
  std::array<std::atomic<int64_t>, kRefusalCauseNames.size()> refusals_{};
  IdleConnections idle_connections_;
  WorkPool pool_;
};

}  // namespace gorgon
