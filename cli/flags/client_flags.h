#pragma once

#include <filesystem>
#include <string>

#include "cli/flags/option_table.h"
#include "coordinator/api/grpc/client.h"

namespace gorgon {

// The flags of a command that can be a server's client.
struct ClientFlags {
  struct Credentials {
    std::filesystem::path token_file;
    bool tls = false;
    std::filesystem::path tls_ca;

    bool operator==(const Credentials&) const = default;
  };

  std::string server;  // Empty: the command runs a model itself.
  Credentials credentials;
  std::string credentials_flag;  // The first that changed them.

  void declare(OptionTable& options);

  // Throws InputError for a flag that would have no effect: `engine_flag` with --server, and the
  // credentials without.
  void refuse_unused(const std::string& engine_flag) const;

  // Reads the files. Throws InputError.
  rpc::ClientOptions resolve() const;
};

}  // namespace gorgon
