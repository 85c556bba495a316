#include "coordinator/text/grammar/schema_scalars.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

namespace gorgon::grammar {
namespace {

using Json = OrderedJson;

// xgrammar's other formats allow text that is not JSON. A format that is not enforced is only a hint.
constexpr auto kFormats = std::to_array<std::string_view>(
    {"date", "time", "date-time", "duration", "ipv4", "ipv6", "hostname", "uuid", "uri", "uri-reference"});
constexpr const char* kEmail = R"(^[\w%+-]+(\.[\w%+-]+)*@([A-Za-z0-9]+(-[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$)";

// Beyond these, xgrammar ignores multipleOf.
constexpr int64_t kLargestStep = 1024;
constexpr long double kWidestSteppedRange = 9999;
constexpr long double kLargestBound = 9e18L;

struct Limit {
  long double value = 0;
  bool exclusive = false;
};

std::optional<Limit> tightest(const Schemas& schemas, bool upper, bool integers) {
  std::optional<Limit> limit;
  for (const Json* schema : schemas) {
    for (const auto& [bound, exclusive] : bounds_of(*schema, upper)) {
      // Negated, so that a higher one is always tighter.
      Limit next{bound->get<long double>() * (upper ? -1 : 1), exclusive};
      if (integers) next = {exclusive ? std::floor(next.value) + 1 : std::ceil(next.value), false};
      if (!limit || next.value > limit->value || (next.value == limit->value && next.exclusive)) limit = next;
    }
  }
  if (limit) limit->value = std::max(limit->value, -kLargestBound) * (upper ? -1 : 1) + 0;
  return limit;
}

// The least whole number whose multiples are multiples of every multipleOf; 0 if there is none of those.
int64_t whole_step(const SchemaDocument& document, const Schemas& schemas, bool integers) {
  int64_t step = 0;
  for (const Json* schema : schemas) {
    if (!schema->contains("multipleOf")) continue;
    const auto own = schema->at("multipleOf").get<double>();
    if (own != std::floor(own) || own > kLargestStep) {
      if (integers && std::fmod(1.0, own) == 0) continue;
      document.refuse("multipleOf", "is enforced only as a whole number of at most 1024");
    }
    step = std::lcm(std::max<int64_t>(step, 1), static_cast<int64_t>(own));
    if (step > kLargestStep)
      document.refuse("multipleOf", "is enforced only as a whole number of at most 1024");
  }
  return step;
}

}  // namespace

Lengths size_limits(const Schemas& schemas, const std::string& unit) {
  const auto count = [](const Json& value) {
    return static_cast<int64_t>(std::min<double>(value.get<double>(), kUnbounded));
  };
  Lengths limits;
  for (const Json* schema : schemas) {
    if (const Json& least = member(*schema, "min" + unit); !least.is_null())
      limits.least = std::max(limits.least, count(least));
    if (const Json& most = member(*schema, "max" + unit); !most.is_null())
      limits.most = std::min(limits.most, count(most));
  }
  return limits;
}

Json string_schema(const SchemaDocument& document, const Schemas& schemas) {
  const Lengths lengths = size_limits(schemas, "Length");
  if (lengths.least > lengths.most) return nullptr;
  std::string pattern;
  std::string format;
  for (const Json* schema : schemas) {
    if (member(*schema, "format").is_string()) format = schema->at("format");
    const Json& own = member(*schema, "pattern");
    if (own.is_null()) continue;
    if (!pattern.empty() && own != pattern)
      document.refuse("pattern", "cannot be enforced twice for one string");
    pattern = own;
  }
  Json result = {{"type", "string"}};
  if (pattern.empty() && lengths.least == 0 && lengths.most == kUnbounded) {
    if (std::ranges::find(kFormats, format) != kFormats.end()) result["format"] = format;
    if (format != "email") return result;
    pattern = kEmail;
  }
  try {
    result["pattern"] = json_string_regex(pattern, lengths);
  } catch (const PatternError& error) {
    document.refuse("pattern", std::string("cannot be enforced: ") + error.what());
  }
  return result;
}

Json number_schema(const SchemaDocument& document, const Schemas& schemas, bool integers) {
  const int64_t step = whole_step(document, schemas, integers);
  integers |= step > 0;
  const std::optional<Limit> low = tightest(schemas, false, integers);
  const std::optional<Limit> high = tightest(schemas, true, integers);
  if (low && high &&
      (low->value == high->value ? low->exclusive || high->exclusive : low->value > high->value))
    return nullptr;
  Json result = {{"type", integers ? "integer" : "number"}};
  const auto add = [&](const std::optional<Limit>& limit, const char* inclusive, const char* exclusive) {
    if (!limit) return;
    if (std::abs(limit->value) > kLargestBound)
      document.refuse(inclusive, "is too far from 0 to be enforced");
    result[limit->exclusive ? exclusive : inclusive] =
        integers ? Json(static_cast<int64_t>(limit->value)) : Json(static_cast<double>(limit->value));
  };
  add(low, "minimum", "exclusiveMinimum");
  add(high, "maximum", "exclusiveMaximum");
  if (step <= 1) return result;
  if ((low || high) && (!low || !high || high->value - low->value > kWidestSteppedRange))
    document.refuse("multipleOf",
                    "is enforced only without bounds, or between two that are under 10,000 apart");
  result["multipleOf"] = step;
  return result;
}

}  // namespace gorgon::grammar
