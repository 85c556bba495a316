#include "coordinator/text/ordered_json.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "coordinator/text/json_string.h"
#include "core/errors.h"

namespace gorgon {
namespace {

constexpr size_t kMaxBytes = size_t{2} << 20U;
constexpr size_t kMaxDepth = 64;
constexpr int kMaxKeys = 2048;  // Each key is found by a search through its object.

[[noreturn]] void refuse_json(std::string_view what, const std::string& complaint) {
  throw RequestError(ErrorCode::InvalidArgument, fmt::format("{} {}", what, complaint));
}

void check_shape(std::string_view text, std::string_view what) {
  if (text.size() > kMaxBytes) refuse_json(what, fmt::format("has more than {} bytes", kMaxBytes));
  std::vector<int> key_counts{0};
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at = closing_quote(text, at);
    } else if (letter == '[' || letter == '{') {
      if (key_counts.size() > kMaxDepth)
        refuse_json(what, fmt::format("is nested more than {} levels deep", kMaxDepth));
      key_counts.push_back(0);
    } else if ((letter == ']' || letter == '}') && key_counts.size() > 1) {
      key_counts.pop_back();
    } else if (letter == ':' && ++key_counts.back() > kMaxKeys) {
      refuse_json(what, fmt::format("has an object of more than {} keys", kMaxKeys));
    }
  }
}

}  // namespace

OrderedJson parse_ordered_json(std::string_view text, std::string_view what) {
  check_shape(text, what);
  OrderedJson value = OrderedJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (value.is_discarded()) refuse_json(what, "is not valid JSON");
  return value;
}

const OrderedJson& member(const OrderedJson& object, const std::string& key) {
  static const OrderedJson kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace gorgon
