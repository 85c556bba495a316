#pragma once

#include <stdexcept>
#include <string>

namespace gorgon {

// The user's flags or files are wrong. Ends a command with exit code 2; any other exception gives 1.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class ErrorCode { InvalidArgument, ResourceExhausted, Unavailable, Cancelled, Internal };

// Ends one request and disturbs no other.
class RequestError : public std::runtime_error {
 public:
  RequestError(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace gorgon
