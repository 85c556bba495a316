#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "coordinator/request/request.h"

// OpenAI request bodies, wherever they come from: an HTTP route or a line of a batch file.
namespace gorgon::openai {

inline constexpr int kMaxPrompts = 1024;  // In one body.

enum class Route { Completions, ChatCompletions };

// From "/v1/completions" or "/v1/chat/completions".
std::optional<Route> route_of(std::string_view path);

// What a body asks of its response, beyond the tokens.
struct ResponseFormat {
  Route route = Route::Completions;
  std::string request_id;  // The client's own, if any.
  int choices_per_prompt = 1;
  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;  // As a field of its own, apart from an echo's.
  bool return_token_ids = false;
  std::vector<std::optional<std::string>> echo_texts;  // With echo, for each prompt: its text, if it has one.
};

struct Body {
  std::string model;              // Empty if it names none. The caller decides whether it matters.
  std::vector<Request> requests;  // One for each prompt; at least one.
  ResponseFormat format;
};

// Throws RequestError, naming the field, for one that is malformed, unknown or not supported.
// parse_request_json() (coordinator/request/request_json.h) makes the JSON from a client's text.
Body parse_body(Route route, const nlohmann::json& json_body);

}  // namespace gorgon::openai
