#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "comm/world.h"
#include "tools/train/head_pass.h"
#include "tools/train/state_cache.h"
#include "tools/train/trees/tree_search.h"

namespace gorgon {

// Replaces what the cache held with about `rows` positions of the leading conversations, and returns the
// rest.
std::span<const Conversation> refill(StateCache& cache, std::span<const Conversation> conversations,
                                     int64_t rows, World& world);

// Lets the heads guess at every drafting position, or at those of the first replies if time runs out.
// It replaces what the cache held. Every rank calls it, and all must run out of time together.
GuessRecord record_guesses(std::span<const Conversation> conversations, StateCache& cache, HeadPass& pass,
                           World& world, const std::function<bool()>& out_of_time = {});

void warn_if_few(const GuessRecord& record, std::string_view remedy);

}  // namespace gorgon
