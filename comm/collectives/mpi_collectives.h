#pragma once

#include <memory>

#include "comm/collectives/collectives.h"
#include "comm/world.h"
#include "kernels/backend.h"

namespace gorgon {

// For a backend whose memory is the host's. Sums are taken in rank order. Every rank calls it together.
std::unique_ptr<Collectives> make_mpi_collectives(Backend& backend, World& world);

}  // namespace gorgon
