#pragma once

#include <memory>
#include <vector>

#include "coordinator/api/grpc/services.h"

namespace grpc {
class Service;
}

namespace gorgon::rpc {

// Every method is served as a stream of bytes both ways, which clients cannot tell from a unary one. Only so
// does gRPC let us see the token before it takes in the message.
std::unique_ptr<grpc::Service> make_service(const std::shared_ptr<Gateway>& gateway,
                                            const std::vector<Method>& methods);

}  // namespace gorgon::rpc
