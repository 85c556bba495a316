#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "coordinator/text/ordered_json.h"
#include "coordinator/text/regex.h"

namespace gorgon::grammar {

// Schemas that must all hold. They point into a SchemaDocument.
using Schemas = std::vector<const OrderedJson*>;

// A client's JSON Schema: follows its references, and judges constants against its parts.
// Everything here throws RequestError.
class SchemaDocument {
 public:
  // `field` names the schema in errors.
  SchemaDocument(const OrderedJson& root, std::string field);

  // Adds the schema, and those that its `$ref` and `allOf` bring in, unless they are there already.
  void gather(const OrderedJson& schema, Schemas& schemas);

  bool accepts(const OrderedJson& schema, const OrderedJson& value);
  bool matches(const std::string& pattern, const std::string& text);

  // What one schema asks of the value of a key.
  Schemas of_property(const OrderedJson& schema, const std::string& key);

  // Gives a schema that the client did not write a place that lasts.
  const OrderedJson* keep(OrderedJson schema) { return &kept_.emplace_back(std::move(schema)); }

  [[noreturn]] void refuse(const std::string& keyword, const std::string& complaint) const;

  // Counts one level of work, and refuses a schema that needs too many or too deep.
  class Visit {
   public:
    explicit Visit(SchemaDocument& document);
    Visit(const Visit&) = delete;
    ~Visit() { --document_.depth_; }

   private:
    SchemaDocument& document_;
  };

 private:
  void check_types(const OrderedJson& schema) const;
  const OrderedJson& target_of(const std::string& reference) const;
  bool accepts_here(const OrderedJson& schema, const OrderedJson& value);
  bool accepts_structure(const OrderedJson& schema, const OrderedJson& value);

  const OrderedJson& root_;
  std::string field_;
  std::deque<OrderedJson> kept_;
  std::map<std::string, Regex> patterns_;
  int depth_ = 0;
  int visits_ = 0;
};

// Whether the schema's `type`, if it has one, includes all values of this type.
bool allows_type(const OrderedJson& schema, const std::string& type);

// The schemas for an array's first items, or null; and the one for the rest, or null.
const OrderedJson& leading_items(const OrderedJson& schema);
const OrderedJson& other_items(const OrderedJson& schema);

struct Bound {
  const OrderedJson* value = nullptr;
  bool exclusive = false;
};

// Those of `minimum` and `exclusiveMinimum`, or of the maxima, in any draft's spelling.
std::vector<Bound> bounds_of(const OrderedJson& schema, bool upper);

}  // namespace gorgon::grammar
