#pragma once

#include <string>

#include <google/protobuf/message.h>

#include "coordinator/api/gateway/memory_budget.h"

// A client's message, from its bytes on. Everything here throws RequestError.
namespace gorgon::rpc {

// gRPC would inflate a message whole before it looked at its size, so that is left to us.
bool is_compressed(std::string_view message);
std::string inflated(std::string_view message, size_t max_bytes, Charge& charge);

// What the message takes at most once it is parsed, together with the request that is read from it.
size_t parsed_bytes(const google::protobuf::Descriptor& type, std::string_view message);

void parse(const std::string& bytes, google::protobuf::Message& message);

template <class Message>
Message parsed(const std::string& bytes) {
  Message message;
  parse(bytes, message);
  return message;
}

}  // namespace gorgon::rpc
