#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

// Rewrites regular expressions with nothing but ranges, groups and counts. xgrammar misreads some other
// constructs, and would let a pattern's quotes and control characters break the JSON around them.
namespace gorgon::grammar {

struct PatternError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr int64_t kUnbounded = INT32_MAX;

struct Lengths {
  int64_t least = 0;
  int64_t most = kUnbounded;
};

// For whole texts that match. Throws PatternError, naming the construct.
std::string plain_regex(std::string_view pattern);

// For what stands between the quotes of JSON strings that match a schema's `pattern` and have these lengths.
// A pattern without anchors must match the whole string. Throws PatternError.
std::string json_string_regex(std::string_view pattern, Lengths lengths);

}  // namespace gorgon::grammar
