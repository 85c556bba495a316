#pragma once

#include <functional>
#include <string>
#include <vector>

#include <google/protobuf/message.h>

#include "coordinator/api/gateway/gateway.h"

// The gRPC services, as tables of methods that take and give serialized messages. server_call.h runs them.
namespace gorgon::rpc {

enum class MethodKind {
  Probe,       // Answered at once. Without the token, as if its message were empty: that is never read.
  Watch,       // The same, and again whenever the answer changes.
  Dialogue,    // Each of its messages is answered at once, without the token.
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
  // What those messages take beyond a small multiple of the update. It also gets an empty one, to begin with.
  std::function<size_t(const Update&)> padding_bytes = [](const Update& /*update*/) { return size_t{0}; };
  std::exception_ptr refusal{};  // In a Stream, instead of the request.
};

// Its functions throw RequestError.
struct Method {
  const char* path;
  MethodKind kind;
  const google::protobuf::Descriptor* input;
  std::string (*answer)(const Gateway&, const std::string& message) = nullptr;  // For the kinds up to Text.
  Exchange (*read)(const Gateway&, const std::string& message) = nullptr;       // For the others.
};

// gorgon.v1.Gorgon
std::vector<Method> gorgon_methods();

// inference.GRPCInferenceService
std::vector<Method> kserve_methods();

// Health and reflection. gRPC's own would parse a message of any size for anybody.
std::vector<Method> standard_methods();

}  // namespace gorgon::rpc
