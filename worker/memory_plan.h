#pragma once

#include <cstddef>

#include "worker/worker_options.h"

namespace gorgon {

// What rank 0, whose share is the largest, allocates.
struct MemoryPlan {
  size_t weight_bytes = 0;
  size_t workspace_bytes = 0;
  size_t kv_page_bytes = 0;
};

// Builds a worker over a backend that only counts, so it reads just the config and cannot drift from
// what a real worker takes. Medusa heads count as random ones; see WorkerOptions::random_heads.
// Throws InputError.
MemoryPlan plan_memory(WorkerOptions options, int ranks, bool gpu);

}  // namespace gorgon
