#pragma once

#include <nlohmann/json_fwd.hpp>

#include "coordinator/request/engine_info.h"

// /tokenize and /detokenize, in vLLM's shapes. Both throw RequestError.
namespace gorgon::http {

// No context length bounds their work.
inline constexpr size_t kMaxTokenRouteBytes = size_t{2} << 20U;

// The tokens that a completion with this `prompt`, or a chat with these `messages`, would start from.
nlohmann::json tokenize(const nlohmann::json& body, const EngineInfo& engine);

nlohmann::json detokenize(const nlohmann::json& body, const EngineInfo& engine);

}  // namespace gorgon::http
