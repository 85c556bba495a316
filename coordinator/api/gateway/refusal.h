#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/errors.h"

namespace gorgon {

enum class RefusalCause { Invalid, Unauthenticated, NotFound, TooLarge, QueueFull, MemoryFull, Unavailable };

inline constexpr auto kRefusalCauseNames = std::to_array<std::string_view>(
    {"invalid", "unauthenticated", "not_found", "too_large", "queue_full", "memory_full", "unavailable"});

// A RequestError whose code alone would not tell its cause.
class Refusal : public RequestError {
 public:
  Refusal(RefusalCause cause, const std::string& message)
      : RequestError(
            cause == RefusalCause::MemoryFull ? ErrorCode::ResourceExhausted : ErrorCode::InvalidArgument,
            message),
        cause_(cause) {}
  RefusalCause cause() const { return cause_; }

 private:
  RefusalCause cause_;
};

// For an error that kept a request from being admitted. Nothing if the client left, or the server is at
// fault.
inline std::optional<RefusalCause> cause_of(const std::exception& error) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) return refusal->cause();
  const auto* failure = dynamic_cast<const RequestError*>(&error);
  switch (failure != nullptr ? failure->code() : ErrorCode::Internal) {
    case ErrorCode::InvalidArgument:
      return RefusalCause::Invalid;
    case ErrorCode::ResourceExhausted:
      return RefusalCause::QueueFull;
    case ErrorCode::Unavailable:
      return RefusalCause::Unavailable;
    default:
      return std::nullopt;
  }
}

}  // namespace gorgon
