#pragma once

#include <functional>
#include <string>
#include <vector>

#include <google/protobuf/message.h>

#include "coordinator/api/gateway/gateway.h"

// The gRPC services, as tables of methods that take and give serialized messages. server_call.h runs them.
namespace gorgon::rpc {

enum class MethodKind {
  Probe,       // Needs no token, so its message is never read.
  Lookup,      // Answered at once.
  Text,        // Answered on the pool.
  Generation,  // One request to the engine.
  Stream,      // Any number of them. A bad one fails alone.
};

// A request to the engine, and the way to answer it.
struct Exchange {
  Request request;
  Pace pace = Pace::Whole;
  // Gives at least one message. Only a Stream's gets updates with errors.
  std::function<std::vector<std::string>(Update)> write;
  std::exception_ptr refusal{};  // In a Stream, instead of the request.
};

// Its functions throw RequestError.
struct Method {
  const char* path;
  MethodKind kind;
  const google::protobuf::Descriptor* input;
  std::string (*answer)(const Gateway&, const std::string& message) = nullptr;  // For the first three kinds.
  Exchange (*read)(const Gateway&, const std::string& message) = nullptr;       // For the others.
};

// gorgon.v1.Gorgon
std::vector<Method> gorgon_methods();

// inference.GRPCInferenceService
std::vector<Method> kserve_methods();

}  // namespace gorgon::rpc
