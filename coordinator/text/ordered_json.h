#pragma once

#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

// JSON whose keys keep their order, as schemas and templates need.
namespace gorgon {

using OrderedJson = nlohmann::ordered_json;

// Throws RequestError, naming the text as `what`, unless it is JSON of a reasonable shape.
OrderedJson parse_ordered_json(std::string_view text, std::string_view what);

// Null, unless `object` is an object with that key.
const OrderedJson& member(const OrderedJson& object, const std::string& key);

}  // namespace gorgon
