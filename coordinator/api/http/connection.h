#pragma once

#include <memory>

#include "coordinator/api/http/routes.h"
#include "coordinator/api/http/transport.h"

namespace gorgon::http {

// Speaks HTTP/1.1 on the transport until the connection ends. The routes must outlive it.
void serve_connection(std::shared_ptr<Transport> transport, const Routes& routes);

}  // namespace gorgon::http
