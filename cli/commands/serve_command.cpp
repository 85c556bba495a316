#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <thread>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "comm/stop_signal.h"
#include "comm/watchdog.h"
#include "coordinator/api/gateway/ready_file.h"
#include "coordinator/api/grpc/server.h"
#include "coordinator/api/http/cors.h"
#include "coordinator/api/http/server.h"
#include "core/io/log.h"
#include "core/io/report.h"
#include "launch/with_engine.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr auto kPollInterval = 50ms;
// Launchers kill a second after SIGTERM, and a failed job has only a few seconds left.
constexpr auto kHastyGrace = 400ms;
constexpr auto kReadGrace = 10s;  // After a drain, for clients to read the rest of their output.

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(kPollInterval);
}

// Ends the engine's requests in the way that the signal asks for. Returns how long clients may then read.
std::chrono::milliseconds wind_down(Engine& engine, bool drain_on_sigterm) {
  const auto drains = [&] {
    return stop_signal() == SIGUSR1 || (stop_signal() == SIGTERM && drain_on_sigterm);
  };
  const auto ended = [&] { return engine.health() != EngineHealth::Draining; };
  engine.drain();
  if (drains()) {
    log::info("draining: open requests finish, and new ones are refused");
    wait_until([&] { return ended() || !drains(); });
    if (engine.health() == EngineHealth::Stopped) return kReadGrace;
  }
  engine.fail("the server is stopping");
  return kHastyGrace;
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

class ServeCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.group("Listeners");
    options.add("grpc", grpc_flag_, "Serve gRPC and KServe here; port 0 picks one").value_name("HOST:PORT");
    options.add("http", http_flag_, "Serve the OpenAI routes, /health and /metrics here")
        .value_name("HOST:PORT");
    options.add("ready-file", ready_path_, "Once ready, write the addresses here as JSON");
    options.add("served-model-name", engine_.engine.model_name,
                "The name that clients ask for (default: --model)");
    options.add("log-requests", gateway_options_.log_requests,
                "Log a line for each request, without its text");
    options.add("drain-on-sigterm", drain_on_sigterm_,
                "Let open requests finish after SIGTERM, as after SIGUSR1");

    options.group("Access");
    options.add("token-file", token_file_,
                "Holds the bearer token that clients need (default: $GORGON_TOKEN)");
    options.add("tls-cert", tls_certificate_, "A PEM certificate chain, for TLS on every listener");
    options.add("tls-key", tls_key_, "Its PEM private key");
    options.add("allow-unauthenticated", allow_unauthenticated_, "Listen beyond loopback without a token");
    options
        .add("allow-origin", gateway_options_.allowed_origins,
             "Let browsers call from this origin (CORS); * is any")
        .value_name("ORIGIN");

    options.group("Limits");
    options.add("max-open-requests", engine_.engine.max_open_requests, "The most requests running or queued")
        .at_least(1);
    options
        .add("max-open-calls", gateway_options_.max_open_calls, "The most calls, with those still being read")
        .at_least(1);
    options
        .add("max-message-bytes", gateway_options_.max_message_bytes, "The largest gRPC message or HTTP body")
        .at_least(1024);
    options
        .add("max-unread-bytes", gateway_options_.max_unread_bytes,
             "End a stream whose client lags by more output")
        .at_least(1024);
    options
        .add("max-request-memory", gateway_options_.max_request_memory,
             "Bytes for all bodies, requests and unsent answers")
        .at_least(1 << 20);
    declare_engine(options, engine_);
  }

  bool winds_down() const override { return true; }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    world.watchdog().leave_on_signal(static_cast<int>(ExitCode::Done),
                                     [] { log::info("stopped by a signal before the model had loaded"); });
    // Before the weights, which may take minutes.
    world.together([&] {
      if (world.is_leader()) open_listeners();
    });
    const Rank rank(world, engine_);
    return with_engine(rank, [&](Engine& engine) { return serve(engine, rank, invocation); });
  }

 private:
  void open_listeners() {
    http::check_origins(gateway_options_.allowed_origins);
    gateway_options_.token = load_token(token_file_);
    gateway_options_.tls = load_tls_identity(tls_certificate_, tls_key_);
    grpc_address_ = checked_address("--grpc", grpc_flag_);
    if (!http_flag_.empty()) {
      http_address_ = checked_address("--http", http_flag_);
      if (grpc_address_.overlaps(*http_address_)) throw InputError("--grpc and --http need different ports");
    }
    ready_file_.claim(ready_path_);
    gateway_ = std::make_shared<Gateway>(gateway_options_);
    if (http_address_) {
      http_.emplace(gateway_, *http_address_);  // So that /health can tell a slow start from a dead server.
      log::info(
          fmt::format("HTTP on {} answers 503 until the model has loaded", http_->address().to_string()));
    }
  }

  ListenAddress checked_address(const char* flag, const std::string& text) const try {
    ListenAddress address = ListenAddress::resolve(text);
    if (!address.loopback && gateway_options_.token.empty() && !allow_unauthenticated_) {
      throw InputError(
          fmt::format("{} can be reached from other machines; give a token (--token-file or {}), or "
                      "--allow-unauthenticated",
                      text, kTokenVariable));
    }
    address.check_free();
    if (!address.loopback && !gateway_options_.tls) {
      log::warn(fmt::format("calls to {} cross the network unencrypted; see --tls-cert", text));
    }
    return address;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", flag, error.what()));
  }

  ExitCode serve(Engine& engine, const Rank& rank, const Invocation& invocation) {
    std::optional<rpc::Server> grpc;
    std::chrono::milliseconds grace = kHastyGrace;
    std::exception_ptr failure;
    try {
      gateway_->attach(engine, {rank.world().size(), rank.backend().device_name()});
      grpc.emplace(gateway_, grpc_address_);
      announce(*grpc, invocation);
      wait_until([&] { return stop_signal() != 0 || !gateway_->serving(); });
      ready_file_.withdraw();
      // A launcher answers one rank's death with SIGTERM to the others.
      const std::optional<int> lost = rank.world().watchdog().silent_rank();
      if (lost && stop_signal() == SIGTERM && gateway_->serving()) {
        rank.world().watchdog().fail(std::runtime_error(fmt::format("rank {} has died or stalled", *lost)));
      }
      grace = wind_down(engine, drain_on_sigterm_);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    // The listeners must not outlive the engine.
    gateway_->stop(grace);
    http_.reset();
    if (failure) std::rethrow_exception(failure);
    return ExitCode::Done;
  }

  void announce(const rpc::Server& grpc, const Invocation& invocation) {
    const std::string http_text = http_ ? http_->address().to_string() : "";
    Report listeners;
    listeners.add("grpc", grpc.address().to_string());
    http_ ? listeners.add("http", http_text) : listeners.add("http", nullptr);
    const std::string addresses = listeners.add("host", host_name()).add("pid", getpid()).spaced_json();
    log::info(fmt::format("serving {}: gRPC on {}{}", gateway_->model_name(), grpc.address().to_string(),
                          http_ ? ", HTTP on " + http_text : ""));
    ready_file_.publish(addresses);
    if (invocation.json) invocation.print(addresses);
  }

  EngineFlags engine_;
  GatewayOptions gateway_options_;
  std::string grpc_flag_ = "127.0.0.1:50051";
  std::string http_flag_;
  fs::path ready_path_;
  fs::path token_file_;
  fs::path tls_certificate_;
  fs::path tls_key_;
  bool allow_unauthenticated_ = false;
  bool drain_on_sigterm_ = false;

  // On rank 0, once checked.
  ListenAddress grpc_address_;
  std::optional<ListenAddress> http_address_;
  ReadyFile ready_file_;
  std::shared_ptr<Gateway> gateway_;
  std::optional<http::Server> http_;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace gorgon
