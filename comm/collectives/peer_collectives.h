#pragma once

#include <memory>
#include <string>

#include "comm/collectives/collectives.h"
#include "comm/world.h"

namespace gorgon {

struct PeerConnection {
  std::unique_ptr<Collectives> collectives;
  std::string why_not;  // The same on every rank, if there are none.
};

// A custom all-reduce, fused with the norm, between ranks that map each other's memory by CUDA IPC. Sums of
// matrices outside its exchange_memory() go to `transport`. Every rank of one node calls it together.
// Exists only in builds that define GORGON_HAS_CUDA.
PeerConnection connect_peers(Backend& backend, World& world, const ExchangeShape& shape,
                             std::shared_ptr<Collectives> transport);

}  // namespace gorgon
