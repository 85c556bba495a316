#include "coordinator/text/grammar/schema.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "coordinator/text/grammar/schema_scalars.h"

namespace gorgon::grammar {
namespace {

using Json = OrderedJson;

constexpr std::string_view kDefinitions = "#/$defs/";
constexpr size_t kMaxUniqueValues = 6;  // Every subset is spelled out.

// A schema that the value must fail, and the keyword that says so.
using Exclusion = std::pair<const Json*, std::string>;

// All that is asked of one value.
struct Demands {
  Schemas schemas = {};
  std::vector<Exclusion> exclusions = {};
  std::set<std::pair<const Json*, std::string>> settled = {};  // Keywords whose branch has been chosen.
};

// One way to meet a keyword that offers several.
struct Way {
  Schemas schemas = {};
  std::vector<Exclusion> exclusions = {};
};

bool lists(const Json& list, const Json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

bool any_has(const Schemas& schemas, std::initializer_list<const char*> keywords) {
  return std::ranges::any_of(schemas, [&](const Json* schema) {
    return std::ranges::any_of(keywords, [&](const char* keyword) { return schema->contains(keyword); });
  });
}

// Without a `type`, those that the keywords speak of. None: the schemas say nothing.
std::vector<std::string> types_of(const Schemas& schemas) {
  std::vector<std::string> types;
  if (any_has(schemas, {"type"})) {
    for (const char* type : {"object", "array", "string", "number", "integer", "boolean", "null"}) {
      const bool allowed =
          std::ranges::all_of(schemas, [&](const Json* schema) { return allows_type(*schema, type); });
      if (allowed && (types.empty() || types.back() != "number" || type != std::string_view("integer")))
        types.emplace_back(type);
    }
    return types;
  }
  if (any_has(schemas, {"properties", "required", "additionalProperties", "patternProperties",
                        "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"})) {
    types.emplace_back("object");
  }
  if (any_has(schemas, {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains",
                        "unevaluatedItems"}))
    types.emplace_back("array");
  if (any_has(schemas, {"pattern", "minLength", "maxLength", "format"})) types.emplace_back("string");
  if (any_has(schemas, {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}))
    types.emplace_back("number");
  return types;
}

Json any_of(std::vector<Json> options) {
  std::erase_if(options, [](const Json& option) { return option.is_null(); });
  if (options.size() <= 1) return options.empty() ? Json() : options[0];
  return {{"anyOf", options}};
}

// In all of its results, null stands for a schema that nothing satisfies.
class Rewriter {
 public:
  Rewriter(const Json& root, const std::string& field) : document_(root, field) {}

  Rule rule_for(const Schemas& schemas) && {
    Json result = rewrite(schemas);
    if (result.is_null()) document_.refuse("the schema", "allows no value");
    for (size_t index = 0; index < definitions_.size(); ++index) {
      if (!definitions_[index].is_null())
        result["$defs"][std::to_string(index)] = std::move(definitions_[index]);
    }
    return {Rule::Kind::Schema, result.dump()};
  }

 private:
  Json rewrite(const Schemas& added, Demands demands = {}) {
    const SchemaDocument::Visit visit(document_);
    for (const Json* schema : added) document_.gather(*schema, demands.schemas);
    const Schemas& schemas = demands.schemas;
    if (std::ranges::any_of(schemas, [](const Json* schema) { return *schema == false; })) return nullptr;
    for (const Json* schema : schemas) {
      if (schema->contains("const")) return constants(Json::array({schema->at("const")}), demands);
      if (schema->contains("enum")) return constants(schema->at("enum"), demands);
    }
    if (const std::optional<std::vector<Way>> ways = next_choice(demands)) {
      std::vector<Json> options;
      for (const Way& way : *ways) {
        Demands chosen = demands;
        chosen.exclusions.insert(chosen.exclusions.end(), way.exclusions.begin(), way.exclusions.end());
        options.push_back(rewrite(way.schemas, std::move(chosen)));
      }
      return any_of(std::move(options));
    }
    std::vector<std::string> types = types_of(schemas);
    if (types.empty() && !any_has(schemas, {"type"})) {
      if (demands.exclusions.empty()) return Json::object();
      types = {"object", "array", "string", "number", "boolean", "null"};
    }
    std::vector<Json> options;
    for (const std::string& type : types) options.push_back(of_type(type, demands));
    return any_of(std::move(options));
  }

  // xgrammar takes schemas for equal that differ only under keys such as "title", unless they are numbered.
  Json numbered(Json schema) {
    schema["x-number"] = ++numbers_;
    return schema;
  }

  Json constants(const Json& values, const Demands& demands) {
    Json kept = Json::array();
    for (const Json& value : values) {
      const auto accepts = [&](const Json* schema) { return document_.accepts(*schema, value); };
      if (std::ranges::all_of(demands.schemas, accepts) &&
          std::ranges::none_of(demands.exclusions, accepts, &Exclusion::first))
        kept.push_back(value);
    }
    return kept.empty() ? Json() : numbered({{"enum", kept}});
  }

  // The ways to meet the first keyword that offers a choice and is not settled yet, which it settles.
  std::optional<std::vector<Way>> next_choice(Demands& demands) {
    for (const Json* schema : demands.schemas) {
      const auto opens = [&](const std::string& keyword) {
        return schema->contains(keyword) && demands.settled.emplace(schema, keyword).second;
      };
      if (opens("not")) return {{Way{{}, {{&schema->at("not"), "not"}}}}};
      if (opens("if")) {
        return {{Way{{&schema->at("if"), &member(*schema, "then")}},
                 Way{{&member(*schema, "else")}, {{&schema->at("if"), "if"}}}}};
      }
      for (const std::string keyword : {"anyOf", "oneOf"}) {
        if (opens(keyword)) return branches(schema->at(keyword), keyword == "oneOf");
      }
      for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
        if (opens(keyword)) return {{Way{conditions(schema->at(keyword))}}};
      }
    }
    return std::nullopt;
  }

  std::vector<Way> branches(const Json& list, bool exclusive) {
    std::vector<Way> ways;
    for (const Json& branch : list) {
      Way& way = ways.emplace_back(Way{{&branch}});
      if (!exclusive) continue;
      for (const Json& other : list) {
        const SchemaDocument::Visit visit(document_);
        if (&other != &branch) way.exclusions.emplace_back(&other, "oneOf");
      }
    }
    return ways;
  }

  // Each dependency as a choice: the key is absent, or what it needs holds.
  const Schemas& conditions(const Json& dependencies) {
    const auto [place, fresh] = conditions_.try_emplace(&dependencies);
    if (!fresh) return place->second;
    for (const auto& [key, needs] : dependencies.items()) {
      Json absent;
      absent["properties"][key] = false;
      const Json present = needs.is_array() ? Json{{"required", needs}} : needs;
      place->second.push_back(document_.keep({{"anyOf", Json::array({absent, present})}}));
    }
    return place->second;
  }

  Json of_type(const std::string& type, const Demands& demands) {
    if (type == "boolean") return constants({true, false}, demands);
    if (type == "null") return constants(Json::array({nullptr}), demands);
    if (type == "object" || type == "array") return defined(type, demands);
    return excluding(type == "string" ? string_schema(document_, demands.schemas)
                                      : number_schema(document_, demands.schemas, type == "integer"),
                     demands);
  }

  // Containers are defined once and referred to, which is what lets them contain themselves.
  Json defined(const std::string& type, const Demands& demands) {
    Schemas telling = demands.schemas;
    std::erase_if(telling,
                  [](const Json* schema) { return schema->size() == 1 && schema->contains("$ref"); });
    const auto [place, fresh] =
        indices_.try_emplace({type, telling, demands.exclusions}, definitions_.size());
    const size_t index = place->second;
    if (fresh) {
      definitions_.push_back(Json::object());
      Json schema = excluding(
          type == "object" ? object_schema(demands.schemas) : array_schema(demands.schemas), demands);
      if (schema.is_null() && recursive_.contains(index))
        document_.refuse("$ref", "leads back to a schema that allows no value");
      definitions_[index] = schema.is_null() ? schema : numbered(std::move(schema));
    } else if (definitions_[index].is_object() && definitions_[index].empty()) {
      recursive_.insert(index);
    }
    if (definitions_[index].is_null()) return nullptr;
    return {{"$ref", std::string(kDefinitions) + std::to_string(index)}};
  }

  Json array_schema(const Schemas& schemas) {
    if (any_has(schemas, {"contains"})) document_.refuse("contains", "cannot be enforced");
    Lengths count = size_limits(schemas, "Items");
    const auto item = [&](size_t index) {
      Schemas parts;
      for (const Json* schema : schemas) {
        const Json& leading = leading_items(*schema);
        parts.push_back(index < leading.size() ? &leading[index] : &other_items(*schema));
      }
      return rewrite(parts);
    };
    size_t leading = 0;
    for (const Json* schema : schemas) leading = std::max(leading, leading_items(*schema).size());
    Json result = {{"type", "array"}, {"items", false}};
    for (size_t index = 0; index <= leading && std::cmp_less(index, count.most); ++index) {
      Json schema = item(index);
      if (schema.is_null()) {
        count.most = static_cast<int64_t>(index);
      } else if (index < leading) {
        result["prefixItems"].push_back(std::move(schema));
      } else {
        result["items"] = std::move(schema);
      }
    }
    if (count.least > count.most) return nullptr;
    const auto is_unique = [](const Json* schema) { return member(*schema, "uniqueItems") == true; };
    if (count.most > 1 && std::ranges::any_of(schemas, is_unique)) return subsets(result, count);
    result["minItems"] = count.least;
    if (count.most < kUnbounded) result["maxItems"] = count.most;
    return result;
  }

  Json subsets(const Json& array, Lengths count) const {
    Json values = Json::array();
    for (const Json& value : member(array["items"], "enum")) {
      if (!lists(values, value)) values.push_back(value);
    }
    if (array.contains("prefixItems") || values.empty() || values.size() > kMaxUniqueValues)
      document_.refuse("uniqueItems", "is enforced only for items from an enum of at most 6 values");
    Json all = Json::array();
    for (unsigned chosen = 0; chosen < 1U << values.size(); ++chosen) {
      Json subset = Json::array();
      for (size_t index = 0; index < values.size(); ++index) {
        if ((chosen >> index & 1U) != 0) subset.push_back(values[index]);
      }
      if (std::ssize(subset) >= count.least && std::ssize(subset) <= count.most) all.push_back(subset);
    }
    return all.empty() ? Json() : Json{{"enum", all}};
  }

  Json object_schema(const Schemas& schemas) {
    Json keys = Json::array();
    Json required = Json::array();
    for (const Json* schema : schemas) {
      for (const auto& [key, value] : member(*schema, "properties").items()) {
        if (!lists(keys, key)) keys.push_back(key);
      }
    }
    const bool declares = !keys.empty();
    for (const Json* schema : schemas) {
      for (const Json& key : member(*schema, "required")) {
        const SchemaDocument::Visit visit(document_);
        if (!lists(keys, key)) keys.push_back(key);
        if (!lists(required, key)) required.push_back(key);
      }
    }
    Json result = {{"type", "object"}, {"properties", Json::object()}, {"required", required}};
    for (const Json& key : keys) {
      Json value = property_schema(schemas, key);
      if (value.is_null() && lists(required, key)) return nullptr;
      if (!value.is_null()) result["properties"][key.get<std::string>()] = std::move(value);
    }
    result["additionalProperties"] = false;
    if (result["properties"].size() == keys.size()) add_other_keys(schemas, declares, result);

    const Lengths count = size_limits(schemas, "Properties");
    const bool open = result["additionalProperties"] != false || result.contains("patternProperties");
    if (count.most < std::max(count.least, std::ssize(required))) return nullptr;
    if (count.least > std::ssize(required)) {
      // Undeclared keys may repeat, so they cannot be counted.
      if (count.least > 1 && open)
        document_.refuse("minProperties", "above 1 cannot be enforced for undeclared keys");
      if (!open && count.least > std::ssize(result["properties"])) return nullptr;
      result["minProperties"] = count.least;
    }
    if (count.most < kUnbounded) result["maxProperties"] = count.most;
    return result;
  }

  Json property_schema(const Schemas& schemas, const std::string& key) {
    Schemas parts;
    for (const Json* schema : schemas) {
      if (schema->contains("propertyNames") && !document_.accepts(schema->at("propertyNames"), key))
        return nullptr;
      Schemas own = document_.of_property(*schema, key);
      if (schema->contains("unevaluatedProperties") && !evaluates(*schema, key))
        own.push_back(&schema->at("unevaluatedProperties"));
      parts.insert(parts.end(), own.begin(), own.end());
    }
    return rewrite(parts);
  }

  bool evaluates(const Json& schema, const std::string& key) {
    Schemas inner;
    document_.gather(schema, inner);
    if (any_has(inner, {"anyOf", "oneOf", "if"}))
      document_.refuse("unevaluatedProperties", "cannot be enforced beside anyOf, oneOf or if");
    return std::ranges::any_of(inner,
                               [&](const Json* part) { return !document_.of_property(*part, key).empty(); });
  }

  // An object that declares keys gets others only where the schema speaks of them.
  void add_other_keys(const Schemas& schemas, bool declares, Json& result) {
    const Json* patterns = nullptr;
    Schemas values;
    Schemas names{document_.keep({{"type", "string"}})};
    for (const Json* schema : schemas) {
      if (schema->contains("propertyNames")) names.push_back(&schema->at("propertyNames"));
      if (member(*schema, "patternProperties").empty()) {
        const bool additional = schema->contains("additionalProperties");
        values.push_back(&member(*schema, additional ? "additionalProperties" : "unevaluatedProperties"));
      } else if (std::exchange(patterns, &schema->at("patternProperties")) != nullptr) {
        document_.refuse("patternProperties", "cannot be enforced twice for one object");
      }
    }
    if (patterns != nullptr) {
      if (names.size() > 1) document_.refuse("propertyNames", "cannot be enforced beside patternProperties");
      return add_pattern_keys(*patterns, values, result);
    }
    if (declares && !any_has(schemas, {"additionalProperties"})) return;
    if (names.size() > 1 && !result["properties"].empty()) return;
    Json value = rewrite(values);
    Json name = rewrite(names);
    if (value.is_null() || name.is_null()) return;
    result["additionalProperties"] = std::move(value);
    if (names.size() > 1) result["propertyNames"] = std::move(name);
  }

  void add_pattern_keys(const Json& patterns, const Schemas& values, Json& result) {
    for (const auto& [pattern, schema] : patterns.items()) {
      if (schema != patterns.front())
        document_.refuse("patternProperties",
                         "cannot be enforced with different schemas, as a key may match both");
      bool repeats_a_key = false;
      for (const auto& [key, value] : result["properties"].items())
        repeats_a_key |= document_.matches(pattern, key);
      Schemas parts = values;
      parts.push_back(&schema);
      Json value = repeats_a_key ? Json() : rewrite(parts);
      if (value.is_null()) continue;
      const Json key = string_schema(document_, {document_.keep({{"pattern", pattern}})});
      result["patternProperties"][key.value("pattern", json_string_regex("", {}))] = std::move(value);
    }
  }

  Json excluding(Json ours, const Demands& demands) {
    for (const auto& [schema, keyword] : demands.exclusions) {
      if (ours.is_null() || is_disjoint(ours, *schema) || narrow_to_fail(ours, *schema)) continue;
      if (covers(*schema, ours)) return nullptr;
      document_.refuse(keyword, keyword == "oneOf"
                                    ? "cannot be enforced, as a value may match several of its branches"
                                    : "cannot be enforced with this condition");
    }
    return ours;
  }

  // Whether all that `ours` allows is sure to be valid under `schema`.
  bool covers(const Json& schema, const Json& ours) {
    const SchemaDocument::Visit visit(document_);
    if (ours.contains("enum")) {
      return std::all_of(ours["enum"].begin(), ours["enum"].end(),
                         [&](const Json& value) { return document_.accepts(schema, value); });
    }
    if (schema == true) return true;
    if (!ours.contains("type") || !schema.is_object() || !allows_type(schema, ours["type"])) return false;
    for (const auto& [keyword, value] : schema.items()) {
      if (keyword == "required" && ours["type"] == "object") {
        if (!std::all_of(value.begin(), value.end(),
                         [&](const Json& key) { return lists(ours["required"], key); }))
          return false;
      } else if (keyword != "type" && keyword != "title" && keyword != "description") {
        return false;
      }
    }
    return true;
  }

  // Keeps an object from satisfying `schema`, by leaving out an optional key that it needs, or by requiring
  // one whose value it would not accept.
  bool narrow_to_fail(Json& ours, const Json& schema) {
    if (member(ours, "type") != "object" || ours.contains("minProperties")) return false;
    Schemas parts;
    document_.gather(schema, parts);
    Json& properties = ours["properties"];
    for (const Json* part : parts) {
      for (const Json& key : member(*part, "required")) {
        if (lists(ours["required"], key)) continue;
        properties.erase(key.get<std::string>());
        ours["additionalProperties"] = false;
        ours.erase("patternProperties");
        ours.erase("propertyNames");
        return true;
      }
    }
    for (const Json* part : parts) {
      for (const auto& [key, value] : properties.items()) {
        const bool is_required = lists(ours["required"], key);
        if (!is_required && ours.contains("maxProperties")) continue;
        Json failing = failing_values(*part, key, value);
        if (failing.is_null()) continue;
        value = std::move(failing);
        if (!is_required) ours["required"].push_back(key);
        return true;
      }
    }
    return false;
  }

  // The part of `ours` that `schema` is sure not to accept for this key.
  Json failing_values(const Json& schema, const std::string& key, const Json& ours) {
    if (!ours.contains("enum")) return fails_key(schema, key, ours) ? ours : Json();
    Json kept = Json::array();
    for (const Json& value : ours["enum"]) {
      if (fails_key(schema, key, {{"enum", Json::array({value})}})) kept.push_back(value);
    }
    return kept.empty() ? Json() : numbered({{"enum", kept}});
  }

  bool fails_key(const Json& schema, const std::string& key, const Json& ours) {
    return std::ranges::any_of(document_.of_property(schema, key),
                               [&](const Json* part) { return is_disjoint(ours, *part); });
  }

  // Whether all that `ours`, a result of this class, allows is sure to be invalid under `schema`.
  bool is_disjoint(const Json& ours, const Json& schema) {
    const SchemaDocument::Visit visit(document_);
    const auto all = [](const Json& list, auto holds) {
      return std::all_of(list.begin(), list.end(), holds);
    };
    if (ours.contains("$ref")) {
      const size_t index = std::stoul(ours["$ref"].get<std::string>().substr(kDefinitions.size()));
      if (!comparing_.emplace(index, &schema).second) return false;
      const bool disjoint = is_disjoint(definitions_[index], schema);
      comparing_.erase({index, &schema});
      return disjoint;
    }
    if (ours.contains("anyOf"))
      return all(ours["anyOf"], [&](const Json& option) { return is_disjoint(option, schema); });
    if (ours.contains("enum"))
      return all(ours["enum"], [&](const Json& value) { return !document_.accepts(schema, value); });
    Schemas parts;
    document_.gather(schema, parts);
    return std::ranges::any_of(parts, [&](const Json* part) {
      for (const char* keyword : {"anyOf", "oneOf"}) {
        if (part->contains(keyword) &&
            all(part->at(keyword), [&](const Json& branch) { return is_disjoint(ours, branch); }))
          return true;
      }
      return *part == false || (ours.contains("type") && is_disjoint_here(ours, *part));
    });
  }

  bool is_disjoint_here(const Json& ours, const Json& schema) {
    const std::string type = ours["type"];
    if (!allows_type(schema, type == "number" ? "integer" : type)) return true;
    if (schema.contains("const") || schema.contains("enum")) {
      const Json values = schema.contains("const") ? Json::array({schema["const"]}) : schema["enum"];
      const std::string kind = type == "integer" ? "number" : type;
      return std::none_of(values.begin(), values.end(),
                          [&](const Json& value) { return value.type_name() == kind; });
    }
    if (type != "object") return false;
    for (const Json& key : ours["required"]) {
      if (fails_key(schema, key, ours["properties"][key.get<std::string>()])) return true;
    }
    const Json& needed = member(schema, "required");
    return ours["additionalProperties"] == false && !ours.contains("patternProperties") &&
           std::any_of(needed.begin(), needed.end(),
                       [&](const Json& key) { return !ours["properties"].contains(key.get<std::string>()); });
  }

  SchemaDocument document_;
  std::map<std::tuple<std::string, Schemas, std::vector<Exclusion>>, size_t> indices_;
  std::deque<Json> definitions_;  // Empty while being rewritten.
  std::set<size_t> recursive_;
  std::set<std::pair<size_t, const Json*>> comparing_;
  std::map<const Json*, Schemas> conditions_;
  int numbers_ = 0;
};

}  // namespace

Rule enforceable_schema(const Json& schema, const std::string& field) {
  return Rewriter(schema, field).rule_for({&schema});
}

Rule enforceable_object(const Json& schema, const std::string& field) {
  static const Json kObject = {{"type", "object"}};
  return Rewriter(schema, field).rule_for({&schema, &kObject});
}

}  // namespace gorgon::grammar
