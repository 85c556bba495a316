#include "cli/client_flags.h"

#include "coordinator/serving/access.h"

namespace gorgon {

void ClientFlags::declare(OptionTable& options) {
  options.group("As a client");
  options.add("server", server, "Call this gRPC server instead of loading a model").value_name("HOST:PORT");
  options.add("token-file", token_file, "Holds the server's bearer token (default: $GORGON_TOKEN)");
  options.add("tls", tls, "Connect with TLS, trusting the system's certificates");
  options.add("tls-ca", tls_ca, "Connect with TLS, trusting these PEM certificates");
  options.group("Options");
}

rpc::ClientOptions ClientFlags::resolve() const {
  if (server.starts_with("http") && server.find("://") != std::string::npos) {
    throw InputError("--server takes the gRPC listener's HOST:PORT, not a URL");
  }
  return {server, load_token(token_file), tls || !tls_ca.empty(),
          tls_ca.empty() ? "" : load_trusted_certificates(tls_ca)};
}

}  // namespace gorgon
