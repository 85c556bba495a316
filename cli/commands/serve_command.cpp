#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "comm/stop_signal.h"
#include "coordinator/api/gateway/ready_file.h"
#include "coordinator/api/grpc/server.h"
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

// Each connection takes one, and the usual soft limit is 1,024.
void allow_more_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) std::this_thread::sleep_for(kPollInterval);
}

// Ends the engine's requests in the way that the signal asks for. Returns how long clients may then read.
std::chrono::milliseconds wind_down(Engine& engine) {
  const auto ended = [&] { return engine.health() != EngineHealth::Draining; };
  engine.drain();
  if (stop_signal() == SIGUSR1) {
    log::info("draining: open requests finish, and new ones are refused");
    wait_until([&] { return ended() || stop_signal() != SIGUSR1; });
    if (engine.health() == EngineHealth::Stopped) return kReadGrace;
  }
  engine.fail("the server is stopping");
  return kHastyGrace;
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

    options.group("Access");
    options.add("token-file", token_file_,
                "Holds the bearer token that clients need (default: $GORGON_TOKEN)");
    options.add("tls-cert", tls_certificate_, "A PEM certificate chain, for TLS on every listener");
    options.add("tls-key", tls_key_, "Its PEM private key");
    options.add("allow-unauthenticated", allow_unauthenticated_, "Listen beyond loopback without a token");

    options.group("Limits");
    options.add("max-open-requests", engine_.engine.max_open_requests, "The most requests running or queued")
        .at_least(1);
    options.add("max-open-calls", gateway_.max_open_calls, "The most calls, with those still being read")
        .at_least(1);
    options.add("max-message-bytes", gateway_.max_message_bytes, "The largest gRPC message or HTTP body")
        .at_least(1024);
    options
        .add("max-unread-bytes", gateway_.max_unread_bytes, "End a stream whose client lags by more output")
        .at_least(1024);
    declare_engine(options, engine_);
  }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    // Before the weights, which may take minutes.
    world.together([&] {
      if (world.is_leader()) check_listeners();
    });
    const Rank rank(world, engine_);
    gateway_.ranks = world.size();
    gateway_.device = rank.backend().device_name();
    catch_stop_signals();
    return with_engine(rank, [&](Engine& engine) { return serve(engine, invocation); });
  }

 private:
  void check_listeners() {
    gateway_.token = load_token(token_file_);
    gateway_.tls = load_tls_identity(tls_certificate_, tls_key_);
    grpc_address_ = checked_address("--grpc", grpc_flag_);
    if (!http_flag_.empty()) {
      http_address_ = checked_address("--http", http_flag_);
      if (grpc_address_.overlaps(*http_address_)) throw InputError("--grpc and --http need different ports");
    }
    ready_file_.claim(ready_path_);
  }

  ListenAddress checked_address(const char* flag, const std::string& text) const try {
    ListenAddress address = ListenAddress::resolve(text);
    if (!address.loopback && gateway_.token.empty() && !allow_unauthenticated_) {
      throw InputError(
          fmt::format("{} can be reached from other machines; give a token (--token-file or {}), or "
                      "--allow-unauthenticated",
                      text, kTokenVariable));
    }
    address.check_free();
    if (!address.loopback && !gateway_.tls) {
      log::warn(fmt::format("calls to {} cross the network unencrypted; see --tls-cert", text));
    }
    return address;
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", flag, error.what()));
  }

  ExitCode serve(Engine& engine, const Invocation& invocation) {
    allow_more_descriptors();
    const auto gateway = std::make_shared<Gateway>(engine, gateway_);
    rpc::Server grpc(gateway, grpc_address_);
    std::optional<http::Server> http;
    if (http_address_) http.emplace(gateway, *http_address_);

    const std::string http_text = http ? http->address().to_string() : "";
    Report listeners;
    listeners.add("grpc", grpc.address().to_string());
    const std::string addresses =
        (http ? listeners.add("http", http_text) : listeners.add("http", nullptr)).spaced_json();
    log::info(fmt::format("serving {}: gRPC on {}{}", gateway->model_name(), grpc.address().to_string(),
                          http ? ", HTTP on " + http_text : ""));
    ready_file_.publish(addresses);
    if (invocation.json) invocation.print(addresses);

    wait_until([&] { return stop_signal() != 0 || !gateway->serving(); });
    ready_file_.withdraw();
    grpc.report_not_serving();
    gateway->stop(wind_down(engine));
    return ExitCode::Done;
  }

  EngineFlags engine_;
  GatewayOptions gateway_;
  std::string grpc_flag_ = "127.0.0.1:50051";
  std::string http_flag_;
  fs::path ready_path_;
  fs::path token_file_;
  fs::path tls_certificate_;
  fs::path tls_key_;
  bool allow_unauthenticated_ = false;

  // On rank 0, once checked.
  ListenAddress grpc_address_;
  std::optional<ListenAddress> http_address_;
  ReadyFile ready_file_;
};

}  // namespace

std::unique_ptr<Command> make_serve_command() { return std::make_unique<ServeCommand>(); }

}  // namespace gorgon
