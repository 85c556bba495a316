#include "cli/flags/client_flags.h"

#include <string_view>

#include "coordinator/api/gateway/access.h"

namespace gorgon {
namespace {

// Without a port, gRPC would try 443, and take a port alone for a host.
bool has_host_and_port(std::string_view address) {
  const size_t colon = address.find_last_not_of("0123456789");
  return colon != std::string_view::npos && colon > 0 && colon + 1 < address.size() && address[colon] == ':';
}

}  // namespace

void ClientFlags::declare(OptionTable& options) {
  options.group("As a client");
  options.add("server", server, "Call this gRPC server instead of loading a model").value_name("HOST:PORT");
  options.watch(credentials, credentials_flag, [&] {
    options.add("token-file", credentials.token_file,
                "Holds the server's bearer token (default: $GORGON_TOKEN)");
    options.add("tls", credentials.tls, "Connect with TLS, trusting the system's certificates");
    options.add("tls-ca", credentials.tls_ca, "Connect with TLS, trusting these PEM certificates");
  });
  options.group("Options");
}

void ClientFlags::refuse_unused(const std::string& engine_flag) const {
  if (server.empty() && !credentials_flag.empty())
    throw InputError(fmt::format("--{} needs --server", credentials_flag));
  if (!server.empty() && !engine_flag.empty()) {
    throw InputError(fmt::format("--{} has no effect with --server; give it to `gorgon serve`", engine_flag));
  }
}

rpc::ClientOptions ClientFlags::resolve() const {
  if (server.starts_with("http") && server.find("://") != std::string::npos) {
    throw InputError("--server takes the gRPC listener's HOST:PORT, not a URL");
  }
  if (!has_host_and_port(server)) throw InputError(fmt::format("--server: '{}' is not HOST:PORT", server));
  const auto& [token_file, tls, tls_ca] = credentials;
  return {server, load_token(token_file), tls || !tls_ca.empty(),
          tls_ca.empty() ? "" : load_trusted_certificates(tls_ca)};
}

}  // namespace gorgon
