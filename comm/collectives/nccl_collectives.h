#pragma once

#include <functional>
#include <memory>

#include "comm/collectives/collectives.h"
#include "kernels/backend.h"

namespace gorgon {

struct NcclSetup {
  int rank = 0;
  int size = 1;
  int oldest_version = 0;       // Among the ranks.
  bool shares_devices = false;  // Some card has more than one rank.
  size_t window_bytes = 0;      // Of the matrices that NCCL itself will sum.
  // Copies rank 0's bytes to every rank.
  std::function<void(void* data, size_t bytes)> broadcast;
};

// These exist only in builds that define GORGON_HAS_CUDA.

// Of the library that was loaded, which may not be the build's. Throws InputError if it is too old.
int nccl_version();

// Every rank calls it together.
std::unique_ptr<Collectives> make_nccl_collectives(Backend& backend, const NcclSetup& setup);

}  // namespace gorgon
