#pragma once

#include <cstdint>
#include <string>

namespace gorgon {

// The start of a user's message, for a chat model to finish. Left to itself, a model asks the same few
// things; these steer it over many kinds of task and many subjects.
std::string opening_for(uint64_t seed);

// A whole second message, which fits any first reply.
std::string follow_up_for(uint64_t seed);

}  // namespace gorgon
