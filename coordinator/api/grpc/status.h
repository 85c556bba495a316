#pragma once

#include <string_view>

#include <grpcpp/support/status.h>

#include "core/errors.h"

namespace gorgon::rpc {

// A RequestError keeps its code; any other exception is INTERNAL.
grpc::Status status_of(const std::exception& error);

RequestError error_of(const grpc::Status& status);

// Such as "INVALID_ARGUMENT".
std::string_view name_of(grpc::StatusCode code);

}  // namespace gorgon::rpc
