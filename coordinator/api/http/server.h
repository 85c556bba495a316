#pragma once

#include <memory>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/gateway/listen_address.h"

namespace gorgon::http {

// Serves the routes of routes.h from a few threads, however many streams there are.
class Server {
 public:
  // Listens at once. Throws InputError if it cannot.
  Server(const std::shared_ptr<Gateway>& gateway, const ListenAddress& address);
  // Drops the connections. Call Gateway::stop() first.
  ~Server();

  const ListenAddress& address() const;  // With the port that was picked.

 private:
  class Running;
  std::unique_ptr<Running> running_;
};

}  // namespace gorgon::http
