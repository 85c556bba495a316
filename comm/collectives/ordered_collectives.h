#pragma once

#include <memory>

#include "comm/collectives/collectives.h"
#include "kernels/backend.h"

namespace gorgon {

// Replaces all_reduce by a scatter, a sum in rank order and a gather. A library's own order changes with the
// size of the message, and with it the rounding of every row.
std::unique_ptr<Collectives> make_ordered_collectives(Backend& backend,
                                                      std::unique_ptr<Collectives> transport);

}  // namespace gorgon
