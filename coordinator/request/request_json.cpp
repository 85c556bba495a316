#include "coordinator/request/request_json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/text/json_string.h"
#include "core/errors.h"

namespace gorgon {
namespace {

using nlohmann::json;

constexpr size_t kMaxExcerptBytes = 64;
constexpr size_t kMaxQuotedScalarBytes = 64;

// Whether the text ends with the key of a value whose own keys must keep their order.
bool ends_with_ordered_key(std::string_view text, int depth) {
  static constexpr auto kOfBodies =
      std::to_array<std::string_view>({R"("tools")", R"("response_format")", R"("structured_outputs")",
                                       R"("chat_template_kwargs")", R"("guided_json")"});
  const std::string_view key = text.substr(0, text.find_last_not_of(": \t\r\n") + 1);
  // A batch's line has its body one level down.
  return key.ends_with(R"("arguments")") ||
         (depth <= 2 &&
          std::ranges::any_of(kOfBodies, [&](std::string_view name) { return key.ends_with(name); }));
}

// Runs before the parser, which would take a hundred times the text's size in memory to find out.
// Returns the values that must keep their order.
std::vector<std::string_view> check_shape(std::string_view text, std::string_view what) {
  std::vector<std::string_view> ordered;
  int ordered_depth = -1;  // Around the one that is open.
  int depth = 0;
  size_t commas = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at = closing_quote(text, at);
    } else if (letter == ']' || letter == '}') {
      if (--depth != ordered_depth || depth < 0) continue;
      ordered.back() = {ordered.back().data(), text.data() + at + 1};
      ordered_depth = -1;
    } else if (letter == '[' || letter == '{' || letter == ',') {
      if (letter != ',' && ordered_depth < 0 && ends_with_ordered_key(text.substr(0, at), depth)) {
        ordered.push_back(text.substr(at));
        ordered_depth = depth;
      }
      if (letter != ',' && ++depth > kMaxJsonDepth) {
        refuse(fmt::format("{} is nested more than {} levels deep", what, kMaxJsonDepth));
      }
      if (++commas > kMaxJsonValues) refuse(fmt::format("{} has more than {} values", what, kMaxJsonValues));
    }
  }
  return ordered;
}

std::string with_values_quoted(std::string_view text, const std::vector<std::string_view>& values) {
  std::string quoted;
  const char* done = text.data();
  for (const std::string_view value : values) {
    quoted.append(done, value.data()).append(json(value).dump());
    done = value.data() + value.size();
  }
  return quoted.append(done, text.data() + text.size());
}

// The scalar that a string spells, or null.
json unquoted(const json& value) {
  const auto& text = value.get_ref<const std::string&>();
  if (text == "True" || text == "False") return text == "True";  // As Python prints them.
  if (text.size() > kMaxQuotedScalarBytes) return nullptr;
  json inner = json::parse(text, nullptr, /*allow_exceptions=*/false);
  return inner.is_number() || inner.is_boolean() ? inner : nullptr;
}

template <class Integer>
Integer read_integer(const json& given, std::string_view field) {
  using Limits = std::numeric_limits<Integer>;
  const json& value = given.is_string() ? unquoted(given) : given.is_number() ? given : json();
  if (value.is_number_unsigned()) {
    if (std::in_range<Integer>(value.get<uint64_t>())) return value.get<Integer>();
  } else if (value.is_number_integer()) {
    if (std::in_range<Integer>(value.get<int64_t>())) return value.get<Integer>();
  } else if (value.is_number_float()) {
    const auto number = value.get<double>();
    const bool fits =
        number >= static_cast<double>(Limits::min()) && number < std::ldexp(1.0, Limits::digits);
    if (fits && number == std::trunc(number)) return static_cast<Integer>(number);
  }
  refuse(fmt::format("{} must be an integer from {} to {}", field, Limits::min(), Limits::max()));
}

}  // namespace

std::string quoted_excerpt(std::string_view word) {
  std::string excerpt(word.substr(0, kMaxExcerptBytes));
  std::ranges::replace_if(
      excerpt, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, '?');
  return fmt::format("'{}{}'", excerpt, word.size() > excerpt.size() ? "..." : "");
}

json parse_request_json(std::string_view text, std::string_view what) {
  const std::vector<std::string_view> ordered = check_shape(text, what);
  // The parser would take a NUL for the end of the text.
  if (text.find('\0') != std::string_view::npos)
    refuse(fmt::format("{} is not valid JSON: it has a NUL byte", what));
  try {
    // Errors must name places in the client's own text.
    return json::parse(ordered.empty() || !json::accept(text) ? text : with_values_quoted(text, ordered));
  } catch (const json::parse_error& error) {
    const bool encoding = std::string_view(error.what()).find("ill-formed UTF-8") != std::string_view::npos;
    refuse(fmt::format("{} is not valid {} at byte {}", what, encoding ? "UTF-8" : "JSON", error.byte));
  } catch (const json::out_of_range&) {
    refuse(fmt::format("{} has a number that is too large", what));
  }
}

template <>
bool read_json(const json& value, std::string_view field) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_string() && unquoted(value).is_boolean()) return unquoted(value).get<bool>();
  refuse(fmt::format("{} must be true or false", field));
}

template <>
int read_json(const json& value, std::string_view field) {
  return read_integer<int>(value, field);
}

template <>
uint64_t read_json(const json& value, std::string_view field) {
  return read_integer<uint64_t>(value, field);
}

template <>
float read_json(const json& value, std::string_view field) {
  if (value.is_string()) return read_json<float>(unquoted(value), field);
  if (!value.is_number()) refuse(fmt::format("{} must be a number", field));
  const auto number = value.get<double>();
  if (std::isfinite(number) && std::abs(number) > std::numeric_limits<float>::max()) {
    refuse(fmt::format("{} must be within the range of a 32-bit float", field));
  }
  return static_cast<float>(number);
}

template <>
std::string read_json(const json& value, std::string_view field) {
  if (!value.is_string()) refuse(fmt::format("{} must be a string", field));
  return value.get<std::string>();
}

const char* finish_reason_name(FinishReason reason) {
  if (reason == FinishReason::ToolCalls) return "tool_calls";
  return reason == FinishReason::Stop ? "stop" : "length";
}

std::string dump_json(const json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
}

}  // namespace gorgon
