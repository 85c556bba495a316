#include "coordinator/api/grpc/status.h"

#include <algorithm>
#include <array>
#include <utility>

#include "coordinator/api/gateway/refusal.h"

namespace gorgon::rpc {
namespace {

using CodePair = std::pair<ErrorCode, grpc::StatusCode>;

// Each of our codes is sent as its first partner.
constexpr auto kCodes = std::to_array<CodePair>({
    {ErrorCode::InvalidArgument, grpc::INVALID_ARGUMENT},
    {ErrorCode::InvalidArgument, grpc::UNAUTHENTICATED},
    {ErrorCode::ResourceExhausted, grpc::RESOURCE_EXHAUSTED},
    {ErrorCode::Unavailable, grpc::UNAVAILABLE},
    {ErrorCode::Cancelled, grpc::CANCELLED},
    {ErrorCode::Cancelled, grpc::DEADLINE_EXCEEDED},
    {ErrorCode::Internal, grpc::INTERNAL},
});

// The message travels in a trailer, and clients reset a call whose trailers pass 8 KiB once escaped.
constexpr size_t kMaxMessageBytes = 2000;

}  // namespace

grpc::Status status_of(const std::exception& error) {
  const auto* refusal = dynamic_cast<const RequestError*>(&error);
  const ErrorCode code = refusal != nullptr ? refusal->code() : ErrorCode::Internal;
  const std::string message = std::string(error.what()).substr(0, kMaxMessageBytes);
  const std::optional<RefusalCause> cause = cause_of(error);
  if (cause == RefusalCause::Unauthenticated) return {grpc::UNAUTHENTICATED, message};
  if (cause == RefusalCause::NotFound) return {grpc::NOT_FOUND, message};
  if (cause == RefusalCause::TooLarge) return {grpc::RESOURCE_EXHAUSTED, message};
  return {std::ranges::find(kCodes, code, &CodePair::first)->second, message};
}

std::string_view name_of(grpc::StatusCode code) {
  switch (code) {
    case grpc::OK:
      return "OK";
    case grpc::CANCELLED:
      return "CANCELLED";
    case grpc::INVALID_ARGUMENT:
      return "INVALID_ARGUMENT";
    case grpc::NOT_FOUND:
      return "NOT_FOUND";
    case grpc::RESOURCE_EXHAUSTED:
      return "RESOURCE_EXHAUSTED";
    case grpc::UNAVAILABLE:
      return "UNAVAILABLE";
    case grpc::UNAUTHENTICATED:
      return "UNAUTHENTICATED";
    default:
      return "INTERNAL";
  }
}

RequestError error_of(const grpc::Status& status) {
  const auto* pair = std::ranges::find(kCodes, status.error_code(), &CodePair::second);
  return {pair == kCodes.end() ? ErrorCode::Internal : pair->first, status.error_message()};
}

}  // namespace gorgon::rpc
