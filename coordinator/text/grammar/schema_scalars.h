#pragma once

#include "coordinator/text/grammar/pattern.h"
#include "coordinator/text/grammar/schema_document.h"

// One schema in xgrammar's keywords for the strings or numbers that all of `schemas` accept; null for none.
namespace gorgon::grammar {

OrderedJson string_schema(const SchemaDocument& document, const Schemas& schemas);
OrderedJson number_schema(const SchemaDocument& document, const Schemas& schemas, bool integers);

// The highest of the schemas' "min" + unit, and the lowest of their "max" + unit.
Lengths size_limits(const Schemas& schemas, const std::string& unit);

}  // namespace gorgon::grammar
