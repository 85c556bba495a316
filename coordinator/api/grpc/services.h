#pragma once

#include <memory>

#include "coordinator/api/gateway/gateway.h"

namespace grpc {
class Service;
}

namespace gorgon::rpc {

// gorgon.v1.Gorgon
std::unique_ptr<grpc::Service> make_gorgon_service(std::shared_ptr<Gateway> gateway);

// inference.GRPCInferenceService
std::unique_ptr<grpc::Service> make_kserve_service(std::shared_ptr<Gateway> gateway);

}  // namespace gorgon::rpc
