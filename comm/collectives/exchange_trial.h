#pragma once

#include <string>

#include "comm/collectives/collectives.h"
#include "comm/world.h"

namespace gorgon {

// Whether an exchange sums in rank order, and so must give the very bits of a plain sum.
enum class SumOrder : bool { Any, ByRank };

// The start-up self-test. Runs real products into the exchange, in a graph, and compares the results with
// sums that went through the host. Returns what went wrong on the first such rank, or nothing. It also makes
// NCCL connect. Every rank calls it together, and gets the same answer.
std::string try_exchange(World& world, Backend& backend, Collectives& exchange, const ExchangeShape& shape,
                         SumOrder order);

// What sum_and_norm() must give, by a gather over MPI between synchronized kernels.
void plain_sum_and_norm(World& world, Backend& backend, const NormArgs& args);

}  // namespace gorgon
