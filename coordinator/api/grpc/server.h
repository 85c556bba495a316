#pragma once

#include <memory>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/gateway/listener.h"

namespace gorgon::rpc {

// Serves gorgon.v1.Gorgon, KServe's inference service, health and reflection on one port.
class Server {
 public:
  // Listens at once. Throws InputError if it cannot.
  Server(const std::shared_ptr<Gateway>& gateway, const ListenAddress& address);
  // Takes about a second at most, whatever the clients do. Call Gateway::stop() first.
  ~Server();

  const ListenAddress& address() const;  // With the port that was picked.

 private:
  struct Running;
  std::unique_ptr<Running> running_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace gorgon::rpc
