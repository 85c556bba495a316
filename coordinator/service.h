#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "coordinator/request/request.h"

namespace gorgon {

enum class RequestId : uint64_t {};

// Called on the service's own thread, one update at a time, possibly before submit() has returned.
// It must not block. It may call submit() and cancel().
using UpdateHandler = std::function<void(Update)>;

// Something that answers requests: the engine in this process, or a server. Thread-safe.
class Service {
 public:
  virtual ~Service() = default;

  // Throws RequestError for a request that it can refuse at once; the handler is then never called.
  virtual RequestId submit(Request request, UpdateHandler handler) = 0;

  // The last update still comes, with ErrorCode::Cancelled. Does nothing if the request has ended.
  virtual void cancel(RequestId id) = 0;
};

// Submits, waits, and returns all updates as one. Throws RequestError.
Update complete(Service& service, Request request);

}  // namespace gorgon
