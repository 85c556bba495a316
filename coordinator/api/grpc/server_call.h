#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include "coordinator/api/grpc/services.h"

namespace gorgon::rpc {

// Every method is served as a stream of bytes both ways, which clients cannot tell from a unary one. Only so
// does gRPC let us see the token before it takes in the message.
// A call must be finished exactly once, or shutdown hangs. It lives until gRPC and the pool are done with it.
class ServerCall : public grpc::ServerBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer>,
                   public std::enable_shared_from_this<ServerCall> {
 public:
  ServerCall(std::shared_ptr<Gateway> gateway, const Method& method, grpc::CallbackServerContext& context);

  void start(const grpc::CallbackServerContext& context);

 protected:
  // What it throws refuses the call.
  virtual void begin(std::string_view authorization) = 0;

  // Counts it, and gives the status for it.
  grpc::Status note_refusal(const std::exception& error);

  // Does nothing once the call is finished.
  void read_next();
  size_t incoming_bytes() const { return incoming_.Length(); }
  std::string take_incoming();
  void drop_incoming() { incoming_.Clear(); }

  // The message as protobuf, with the cost of parsing it charged.
  std::string unpack(std::string message, size_t max_bytes, Charge& charge) const;

  void write(std::string message);
  void drop_outgoing() { outgoing_.Clear(); }
  void finish(const grpc::Status& status, std::optional<std::string> last_message = std::nullopt);

  const std::shared_ptr<Gateway> gateway_;
  const Method method_;
  const std::shared_ptr<CallRecord> call_;

 private:
  void OnDone() override;

  std::shared_ptr<ServerCall> self_;
  grpc::ByteBuffer incoming_;
  grpc::ByteBuffer outgoing_;
  std::mutex mutex_;
  bool finished_ = false;
  std::optional<RefusalCause> refused_;
};

// For the kinds up to Lookup.
std::shared_ptr<ServerCall> make_lookup_call(std::shared_ptr<Gateway> gateway, const Method& method,
                                             grpc::CallbackServerContext& context);

// For the others.
std::shared_ptr<ServerCall> make_outbox_call(std::shared_ptr<Gateway> gateway, const Method& method,
                                             grpc::CallbackServerContext& context);

}  // namespace gorgon::rpc
