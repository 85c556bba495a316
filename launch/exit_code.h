#pragma once

namespace gorgon {

enum class ExitCode {
  Done = 0,
  Failed = 1,         // Also a missed threshold, and any exception but an InputError.
  BadInput = 2,       // An InputError, or a RequestError with ErrorCode::InvalidArgument.
  StoppedEarly = 75,  // Running the command again resumes it.
};

}  // namespace gorgon
