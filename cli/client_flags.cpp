#include "cli/client_flags.h"

#include <initializer_list>
#include <string_view>

#include "coordinator/serving/access.h"

namespace gorgon {
namespace {

struct FlagUse {
  std::string_view name;
  bool used;
};

void forbid(std::initializer_list<FlagUse> uses, std::string_view why) {
  for (const FlagUse& use : uses) {
    if (use.used) throw InputError(fmt::format("--{} {}", use.name, why));
  }
}

// Without a port, gRPC would try 443, and take a port alone for a host.
bool has_host_and_port(std::string_view address) {
  const size_t colon = address.find_last_not_of("0123456789");
  return colon != std::string_view::npos && colon > 0 && colon + 1 < address.size() && address[colon] == ':';
}

}  // namespace

void ClientFlags::declare(OptionTable& options) {
  options.group("As a client");
  options.add("server", server, "Call this gRPC server instead of loading a model").value_name("HOST:PORT");
  options.add("token-file", token_file, "Holds the server's bearer token (default: $GORGON_TOKEN)");
  options.add("tls", tls, "Connect with TLS, trusting the system's certificates");
  options.add("tls-ca", tls_ca, "Connect with TLS, trusting these PEM certificates");
  options.group("Options");
}

void ClientFlags::refuse_unused(const EngineFlags& engine) const {
  if (server.empty()) {
    forbid({{"token-file", !token_file.empty()}, {"tls", tls}, {"tls-ca", !tls_ca.empty()}},
           "needs --server");
    return;
  }
  const EngineFlags defaults;
  const WorkerOptions& worker = engine.worker;
  forbid({{"model", !engine.model.empty()},
          {"tokenizer", !engine.tokenizer.empty()},
          {"chat-template", !engine.chat_template.empty()},
          {"random-weights", worker.random_weights},
          {"heads", !engine.heads.empty()},
          {"drafter", engine.drafters.has_value()},
          {"medusa-choices", !worker.medusa_choices.empty()},
          {"max-draft-len", worker.max_draft_len != 0},
          {"num-medusa-heads", worker.medusa_heads != 0},
          {"fixed-tree", engine.engine.fixed_tree},
          {"device", engine.device != defaults.device},
          {"dtype", worker.dtype.has_value()},
          {"quantize", worker.quantize},
          {"kv-dtype", worker.kv_dtype.has_value()},
          {"deterministic", engine.deterministic},
          {"threads", engine.threads != 0},
          {"max-seq-len", worker.max_seq_len != 0},
          {"max-batch-size", worker.max_batch_size != 0},
          {"max-step-rows", worker.max_step_rows != 0},
          {"kv-cache-tokens", worker.kv_cache_tokens != 0},
          {"no-prefix-cache", !engine.engine.prefix_cache},
          {"attention-window", worker.attention_window != 0},
          {"sink-tokens", worker.sink_tokens != 0},
          {"step-timeout", engine.step_timeout != defaults.step_timeout}},
         "has no effect with --server; give it to `gorgon serve`");
}

rpc::ClientOptions ClientFlags::resolve() const {
  if (server.starts_with("http") && server.find("://") != std::string::npos) {
    throw InputError("--server takes the gRPC listener's HOST:PORT, not a URL");
  }
  if (!has_host_and_port(server)) throw InputError(fmt::format("--server: '{}' is not HOST:PORT", server));
  return {server, load_token(token_file), tls || !tls_ca.empty(),
          tls_ca.empty() ? "" : load_trusted_certificates(tls_ca)};
}

}  // namespace gorgon
