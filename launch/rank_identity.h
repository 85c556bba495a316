#pragma once

#include "comm/world.h"
#include "kernels/backend.h"
#include "launch/engine_flags.h"

namespace gorgon {

// Ranks that differ would hang or answer nonsense, so this throws InputError on all of them, naming
// what differs. Files are compared by content, since nodes may keep them under different paths.
void require_identical_ranks(World& world, const WorkerOptions& options, const Backend& backend,
                             ExchangeChoice exchange);

}  // namespace gorgon
