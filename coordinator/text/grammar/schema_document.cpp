#include "coordinator/text/grammar/schema_document.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "coordinator/text/work_limit.h"
#include "core/errors.h"

namespace gorgon::grammar {
namespace {

using Json = OrderedJson;

constexpr int kMaxDepth = 200;
constexpr int kTicksPerVisit = 500;
constexpr int kMaxVisits = 200'000;

std::string type_of(const Json& value) {
  if (value.is_number()) return value.is_number_float() ? "number" : "integer";
  return value.type_name();
}

int64_t size_of(const Json& value) {
  if (!value.is_string()) return static_cast<int64_t>(value.size());
  return std::ranges::count_if(value.get_ref<const std::string&>(),
                               [](char byte) { return (byte & 0xC0) != 0x80; });
}

bool fits_size(const Json& schema, const Json& value, const std::string& unit) {
  const Json& least = member(schema, "min" + unit);
  const Json& most = member(schema, "max" + unit);
  return (least.is_null() || size_of(value) >= least) && (most.is_null() || size_of(value) <= most);
}

bool fits_range(const Json& schema, const Json& value) {
  for (const bool upper : {false, true}) {
    for (const auto& [bound, exclusive] : bounds_of(schema, upper)) {
      if (value == *bound ? exclusive : (value > *bound) == upper) return false;
    }
  }
  const Json& step = member(schema, "multipleOf");
  return step.is_null() || std::fmod(value.get<double>(), step.get<double>()) == 0;
}

std::string percent_decoded(const std::string& text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    unsigned char byte = text[at];
    if (byte == '%' && at + 2 < text.size()) {
      std::from_chars(text.data() + at + 1, text.data() + at + 3, byte, 16);
      at += 2;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

}  // namespace

bool allows_type(const Json& schema, const std::string& type) {
  const Json& types = member(schema, "type");
  const auto covers = [&](const Json& name) {
    return name == type || (name == "number" && type == "integer");
  };
  return types.is_null() || std::any_of(types.begin(), types.end(), covers);
}

const Json& leading_items(const Json& schema) {
  return member(schema, member(schema, "items").is_array() ? "items" : "prefixItems");
}

const Json& other_items(const Json& schema) {
  const Json& rest = member(schema, member(schema, "items").is_array() ? "additionalItems" : "items");
  return rest.is_null() ? member(schema, "unevaluatedItems") : rest;
}

std::vector<Bound> bounds_of(const Json& schema, bool upper) {
  const Json& inclusive = member(schema, upper ? "maximum" : "minimum");
  const Json& exclusive = member(schema, upper ? "exclusiveMaximum" : "exclusiveMinimum");
  std::vector<Bound> bounds;
  if (inclusive.is_number()) bounds.push_back({&inclusive, exclusive == true});
  if (exclusive.is_number()) bounds.push_back({&exclusive, true});
  return bounds;
}

SchemaDocument::SchemaDocument(const Json& root, std::string field) : root_(root), field_(std::move(field)) {}

SchemaDocument::Visit::Visit(SchemaDocument& document) : document_(document) {
  if (document.depth_ == kMaxDepth || ++document.visits_ > kMaxVisits)
    document.refuse("$ref, anyOf or oneOf", "make the schema too deep or too large");
  WorkLimit::tick(kTicksPerVisit);
  ++document.depth_;
}

void SchemaDocument::refuse(const std::string& keyword, const std::string& complaint) const {
  throw RequestError(ErrorCode::InvalidArgument, fmt::format("{}: {} {}", field_, keyword, complaint));
}

void SchemaDocument::check_types(const Json& schema) const {
  const auto expect = [&](std::initializer_list<const char*> keywords, const char* kind, auto holds) {
    for (const char* keyword : keywords) {
      if (const Json& value = member(schema, keyword); !value.is_null() && !holds(value))
        refuse(keyword, fmt::format("must be {}", kind));
    }
  };
  expect({"$ref", "pattern"}, "a string", [](const Json& value) { return value.is_string(); });
  expect({"allOf", "anyOf", "oneOf", "enum", "prefixItems"}, "a list",
         [](const Json& value) { return value.is_array(); });
  expect({"properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"},
         "an object", [](const Json& value) { return value.is_object(); });
  expect({"minimum", "maximum"}, "a number", [](const Json& value) { return value.is_number(); });
  expect({"exclusiveMinimum", "exclusiveMaximum"}, "a number",
         [](const Json& value) { return value.is_number() || value.is_boolean(); });
  expect({"multipleOf"}, "a number above 0",
         [](const Json& value) { return value.is_number() && value > 0; });
  expect({"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"},
         "a number of at least 0", [](const Json& value) { return value.is_number() && value >= 0; });
  expect({"required"}, "a list of strings", [](const Json& value) {
    return value.is_array() &&
           std::all_of(value.begin(), value.end(), [](const Json& key) { return key.is_string(); });
  });
  expect({"type"}, "string, number, integer, boolean, null, array or object, or a list of them",
         [](const Json& value) {
           static const Json kTypes = {"string", "number", "integer", "boolean", "null", "array", "object"};
           return std::all_of(value.begin(), value.end(), [](const Json& name) {
             return std::find(kTypes.begin(), kTypes.end(), name) != kTypes.end();
           });
         });
  for (const char* keyword : {"$dynamicRef", "$recursiveRef"}) {
    if (schema.contains(keyword)) refuse(keyword, "cannot be enforced");
  }
}

const Json& SchemaDocument::target_of(const std::string& reference) const {
  try {
    if (reference.starts_with('#')) return root_.at(Json::json_pointer(percent_decoded(reference.substr(1))));
  } catch (const Json::exception&) {  // Refused below.
  }
  refuse("$ref", "must be a JSON pointer to a part of the same schema, such as #/$defs/name");
}

void SchemaDocument::gather(const Json& schema, Schemas& schemas) {
  const Visit visit(*this);
  if (schema.is_null() || schema == true || std::ranges::find(schemas, &schema) != schemas.end()) return;
  if (!schema.is_object() && schema != false) refuse("each schema", "must be an object or a boolean");
  check_types(schema);
  schemas.push_back(&schema);
  if (const Json& reference = member(schema, "$ref"); !reference.is_null())
    gather(target_of(reference), schemas);
  for (const Json& part : member(schema, "allOf")) gather(part, schemas);
}

bool SchemaDocument::matches(const std::string& pattern, const std::string& text) {
  try {
    auto found = patterns_.find(pattern);
    if (found == patterns_.end()) found = patterns_.emplace(pattern, Regex(pattern)).first;
    return found->second.is_found_in(text);
  } catch (const InputError&) {
    refuse("pattern", "is not a regular expression");
  }
}

Schemas SchemaDocument::of_property(const Json& schema, const std::string& key) {
  Schemas schemas;
  if (const Json& declared = member(member(schema, "properties"), key); !declared.is_null())
    schemas.push_back(&declared);
  for (const auto& [pattern, value] : member(schema, "patternProperties").items()) {
    if (matches(pattern, key)) schemas.push_back(&value);
  }
  if (schemas.empty() && schema.contains("additionalProperties"))
    schemas.push_back(&schema["additionalProperties"]);
  return schemas;
}

bool SchemaDocument::accepts(const Json& schema, const Json& value) {
  const Visit visit(*this);
  Schemas schemas;
  gather(schema, schemas);
  return std::ranges::all_of(schemas, [&](const Json* part) { return accepts_here(*part, value); });
}

bool SchemaDocument::accepts_here(const Json& schema, const Json& value) {
  const auto accepting = [&](const char* keyword) {
    return std::count_if(schema[keyword].begin(), schema[keyword].end(),
                         [&](const Json& branch) { return accepts(branch, value); });
  };
  const Json& listed = member(schema, "enum");
  if (schema == false || !allows_type(schema, type_of(value))) return false;
  if (schema.contains("const") && schema["const"] != value) return false;
  if (!listed.is_null() && std::find(listed.begin(), listed.end(), value) == listed.end()) return false;
  if (schema.contains("anyOf") && accepting("anyOf") == 0) return false;
  if (schema.contains("oneOf") && accepting("oneOf") != 1) return false;
  if (schema.contains("not") && accepts(schema["not"], value)) return false;
  if (schema.contains("if") &&
      !accepts(member(schema, accepts(schema["if"], value) ? "then" : "else"), value))
    return false;
  if (value.is_number()) return fits_range(schema, value);
  if (!value.is_string()) return !value.is_structured() || accepts_structure(schema, value);
  const Json& pattern = member(schema, "pattern");
  return fits_size(schema, value, "Length") && (pattern.is_null() || matches(pattern, value));
}

bool SchemaDocument::accepts_structure(const Json& schema, const Json& value) {
  for (const char* keyword : {"uniqueItems", "contains", "dependencies", "dependentRequired",
                              "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}) {
    if (schema.contains(keyword)) refuse(keyword, "cannot be enforced beside an enum of lists or objects");
  }
  if (value.is_array()) {
    const Json& leading = leading_items(schema);
    for (size_t index = 0; index < value.size(); ++index) {
      if (!accepts(index < leading.size() ? leading[index] : other_items(schema), value[index])) return false;
    }
    return fits_size(schema, value, "Items");
  }
  for (const auto& [key, item] : value.items()) {
    if (!accepts(member(schema, "propertyNames"), key)) return false;
    for (const Json* part : of_property(schema, key)) {
      if (!accepts(*part, item)) return false;
    }
  }
  const Json& required = member(schema, "required");
  return fits_size(schema, value, "Properties") &&
         std::all_of(required.begin(), required.end(),
                     [&](const Json& key) { return value.contains(key.get<std::string>()); });
}

}  // namespace gorgon::grammar
