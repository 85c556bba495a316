#pragma once

#include <span>

#include "comm/world.h"
#include "worker/training/head_pass.h"
#include "worker/training/state_cache.h"
#include "worker/training/tree_search.h"

namespace gorgon {

// Lets the heads guess at every drafting position. It replaces what the cache held. Every rank calls it.
GuessRecord record_guesses(std::span<const Conversation> conversations, StateCache& cache, HeadPass& pass,
                           World& world);

}  // namespace gorgon
