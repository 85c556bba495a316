#pragma once

#include <functional>
#include <string>

#include "core/errors.h"

namespace gorgon {

// The message of the InputError that `action` throws.
inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace gorgon
