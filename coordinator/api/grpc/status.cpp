#include "coordinator/api/grpc/status.h"

#include <algorithm>
#include <array>
#include <utility>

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
  return {std::ranges::find(kCodes, code, &CodePair::first)->second,
          std::string(error.what()).substr(0, kMaxMessageBytes)};
}

RequestError error_of(const grpc::Status& status) {
  const auto* pair = std::ranges::find(kCodes, status.error_code(), &CodePair::second);
  return {pair == kCodes.end() ? ErrorCode::Internal : pair->first, status.error_message()};
}

}  // namespace gorgon::rpc
