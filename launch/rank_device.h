#pragma once

#include <memory>

#include "comm/collectives/collectives.h"
#include "comm/world.h"
#include "kernels/backend.h"
#include "launch/engine_flags.h"

namespace gorgon {

// Connecting and warming up may take this much longer than --step-timeout allows a step.
inline constexpr double kStartUpSeconds = 300;

struct RankDevice {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collectives> collectives;
  int ranks_on_device = 1;
};

// Picks this rank's card or cores, and connects it to the others. Every rank calls it together.
RankDevice open_rank_device(World& world, const EngineFlags& flags);

}  // namespace gorgon
