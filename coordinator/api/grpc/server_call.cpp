#include "coordinator/api/grpc/server_call.h"

#include <utility>

#include "coordinator/api/grpc/status.h"
#include "coordinator/api/grpc/wire.h"
#include "coordinator/request/validation.h"

namespace gorgon::rpc {
namespace {

using Context = grpc::CallbackServerContext;

std::string_view header(const Context& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  return found == context.client_metadata().end()
             ? ""
             : std::string_view(found->second.data(), found->second.size());
}

grpc::ByteBuffer as_buffer(std::string bytes) {
  auto* owned = new std::string(std::move(bytes));
  const grpc::Slice slice(
      owned->data(), owned->size(), [](void* text) { delete static_cast<std::string*>(text); }, owned);
  return {&slice, 1};
}

}  // namespace

ServerCall::ServerCall(std::shared_ptr<Gateway> gateway, const Method& method, Context& context)
    : gateway_(std::move(gateway)),
      method_(method),
      call_(gateway_->begin_call(method.path, header(context, "x-request-id"))) {
  context.AddInitialMetadata("x-request-id", call_->request_id);
}

void ServerCall::start(const Context& context) try {
  self_ = shared_from_this();
  begin(header(context, "authorization"));
} catch (const std::exception& error) {
  finish(note_refusal(error));
}

grpc::Status ServerCall::note_refusal(const std::exception& error) {
  const std::optional<RefusalCause> cause = cause_of(error);
  if (cause) gateway_->count_refusal(*cause);
  const std::lock_guard lock(mutex_);
  refused_ = cause;
  return status_of(error);
}

void ServerCall::read_next() {
  const std::lock_guard lock(mutex_);
  if (!finished_) StartRead(&incoming_);
}

std::string ServerCall::take_incoming() {
  std::vector<grpc::Slice> slices;
  if (!incoming_.Dump(&slices).ok()) refuse("the request cannot be read");
  std::string bytes;
  bytes.reserve(incoming_.Length());
  incoming_.Clear();
  for (const grpc::Slice& slice : slices)
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  return bytes;
}

std::string ServerCall::unpack(std::string message, size_t max_bytes, Charge& charge) const {
  if (is_compressed(message)) message = inflated(message, max_bytes, charge);
  charge.resize(parsed_bytes(*method_.input, message));
  return message;
}

void ServerCall::write(std::string message) {
  outgoing_ = as_buffer(std::move(message));
  StartWrite(&outgoing_);
}

void ServerCall::finish(const grpc::Status& status, std::optional<std::string> last_message) {
  {
    const std::lock_guard lock(mutex_);
    finished_ = true;
    if (method_.kind > MethodKind::Watch) gateway_->log_call(*call_, name_of(status.error_code()), refused_);
  }
  if (!last_message) return Finish(status);
  outgoing_ = as_buffer(*std::move(last_message));
  StartWriteAndFinish(&outgoing_, {}, status);
}

void ServerCall::OnDone() { const std::shared_ptr<ServerCall> last_owner = std::move(self_); }

}  // namespace gorgon::rpc
