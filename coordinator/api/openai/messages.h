#pragma once

#include <nlohmann/json_fwd.hpp>

#include "coordinator/request/request.h"

namespace gorgon::openai {

// A body's `messages`. Clients send earlier answers back whole, so fields that are not known go to the
// template. Throws RequestError.
Chat read_chat(const nlohmann::json& messages);

}  // namespace gorgon::openai
