#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "coordinator/request/request.h"
#include "coordinator/request/validation.h"

// Reading JSON that a client wrote. Every failure is a RequestError with InvalidArgument.
namespace gorgon {

inline constexpr int kMaxJsonDepth = 32;
inline constexpr size_t kMaxJsonValues = size_t{4} << 20U;

// A client's own word, cut short and made printable, in quotes, for an error message.
std::string quoted_excerpt(std::string_view word);

// `what` names the text in errors, which never repeat the text itself.
// Schemas, tools and the like come back as strings that hold their JSON, which keeps the order of their keys.
nlohmann::json parse_request_json(std::string_view text, std::string_view what);

// Numbers and booleans may be quoted.
template <class Value>
Value read_json(const nlohmann::json& value, std::string_view field) = delete;
template <>
bool read_json(const nlohmann::json& value, std::string_view field);
template <>
int read_json(const nlohmann::json& value, std::string_view field);
template <>
uint64_t read_json(const nlohmann::json& value, std::string_view field);
template <>
float read_json(const nlohmann::json& value, std::string_view field);
template <>
std::string read_json(const nlohmann::json& value, std::string_view field);

// "stop", "length" or "tool_calls", as every protocol spells them.
const char* finish_reason_name(FinishReason reason);

// One line, with U+FFFD for any invalid UTF-8.
std::string dump_json(const nlohmann::json& value);

}  // namespace gorgon
