#pragma once

#include <string>

#include "coordinator/text/grammar/rule.h"
#include "coordinator/text/ordered_json.h"

namespace gorgon::grammar {

// Rewrites a JSON Schema with only the keywords that xgrammar enforces; it skips others in silence.
// Every text that the rule allows is valid under `schema`. docs/structured-output.md says which valid texts
// it leaves out. Throws RequestError, naming `field` and the keyword that cannot be enforced.
Rule enforceable_schema(const OrderedJson& schema, const std::string& field);

// The same, but only for values that are objects, as a tool's arguments are.
Rule enforceable_object(const OrderedJson& schema, const std::string& field);

}  // namespace gorgon::grammar
