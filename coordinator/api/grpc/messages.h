#pragma once

#include <gorgon/v1/gorgon.pb.h>

#include "coordinator/request/request.h"

// Between gorgon.v1's messages and the one request type, in both directions.
namespace gorgon::rpc {

// Throws RequestError, also for a field that this version does not know.
Request from_message(const v1::GenerateRequest& message);
Chat from_message(const v1::Chat& message);
// Throws RequestError for text that is not UTF-8, which protobuf cannot carry.
v1::GenerateRequest to_message(const Request& request);

// The usage goes only with the last update, and marks it.
Update from_message(const v1::GenerateResponse& message);
// A GenerateResponse. Its scores are never all held as messages, which take six times their size.
std::string serialized(Update update);

}  // namespace gorgon::rpc
