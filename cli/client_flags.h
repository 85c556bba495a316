#pragma once

#include <filesystem>
#include <string>

#include "cli/engine_flags.h"
#include "cli/option_table.h"
#include "coordinator/rpc/client.h"

namespace gorgon {

// The flags of a command that can be a server's client.
struct ClientFlags {
  std::string server;  // Empty: the command runs a model itself.
  std::filesystem::path token_file;
  bool tls = false;
  std::filesystem::path tls_ca;

  void declare(OptionTable& options);

  // Throws InputError for a flag that would have no effect: the engine's with --server, and these without.
  void refuse_unused(const EngineFlags& engine) const;

  // Reads the files. Throws InputError.
  rpc::ClientOptions resolve() const;
};

}  // namespace gorgon
