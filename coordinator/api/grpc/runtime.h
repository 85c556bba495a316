#pragma once

namespace gorgon::rpc {

// Starts gRPC's runtime for the rest of the process's life, and sends its messages to our log.
void start_runtime();

}  // namespace gorgon::rpc
