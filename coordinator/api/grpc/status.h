#pragma once

#include <grpcpp/support/status.h>

#include "core/errors.h"

namespace gorgon::rpc {

// A RequestError keeps its code; any other exception is INTERNAL.
grpc::Status status_of(const std::exception& error);

RequestError error_of(const grpc::Status& status);

}  // namespace gorgon::rpc
