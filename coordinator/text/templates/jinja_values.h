#pragma once

#include <jinja/runtime.h>

#include <string>
#include <vector>

// Filters and methods as Python has them, where the engine's differ: it counts bytes for characters, knows
// only ASCII, and rounds numbers. Errors are std::runtime_errors.
namespace gorgon {

inline constexpr size_t kMaxTemplateBytes = size_t{64} << 20U;  // Of any one text.
inline constexpr size_t kMaxTemplateItems = 100'000;  // Of a list; Jinja's sandbox has it for range().

jinja::value text_value(const std::string& text);

// Python's str(). An undefined value is empty.
std::string text_of(const jinja::value& value);

// What a loop over the value visits.
std::vector<jinja::value> items_of(const jinja::value& value);

// These two give null where the engine's own will do.
jinja::value mended_filter(const std::string& name, const jinja::value& input, const jinja::func_args& args);
jinja::value mended_method(const std::string& name, const jinja::value& object, const jinja::func_args& args);

// Python's sequence[start:stop:step]. Null or none stands for a part that is left out.
jinja::value slice_of(const jinja::value& sequence, const jinja::value& start, const jinja::value& stop,
                      const jinja::value& step);

bool are_equal(const jinja::value& left, const jinja::value& right);

}  // namespace gorgon
