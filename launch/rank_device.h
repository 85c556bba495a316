#pragma once

#include <memory>
#include <vector>

#include "comm/placement.h"
#include "kernels/backend.h"
#include "launch/engine_flags.h"

namespace gorgon {

#ifdef GORGON_HAS_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

struct RankDevice {
  std::unique_ptr<Backend> backend;
  int ranks_on_device = 1;
  std::vector<Resources> ranks;
};

// Picks this rank's card or cores, and warns of a bad placement. Every rank calls it together.
RankDevice open_rank_device(World& world, const EngineFlags& flags);

}  // namespace gorgon
