#pragma once

#include <span>

#include "comm/world.h"
#include "tools/train/head_pass.h"
#include "tools/train/state_cache.h"
#include "tools/train/trees/tree_search.h"

namespace gorgon {

// Lets the heads guess at every drafting position. It replaces what the cache held. Every rank calls it.
GuessRecord record_guesses(std::span<const Conversation> conversations, StateCache& cache, HeadPass& pass,
                           World& world);

}  // namespace gorgon
