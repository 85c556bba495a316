#pragma once

#include <string>

#include "kernels/backend.h"
#include "worker/drafters/medusa/medusa_weights.h"
#include "worker/memory_plan.h"

// Whether a model fits, known before any weight is read. All throw InputError.
namespace gorgon {

struct Hardware {
  int ranks = 1;
  bool gpu = true;
  size_t free_bytes = 0;  // On each device, before loading.
};

struct MemoryFit {
  MemoryPlan plan;
  MedusaShape heads;
  int64_t kv_tokens = 0;       // What the memory that is left can hold.
  bool fits = false;           // A worker with these options would start,
  bool copies_lm_head = true;  // and with this one.
};

MemoryFit fit_memory(WorkerOptions options, const Hardware& hardware);

// A sentence with the fewest such devices that would do, with and without FP8.
std::string ways_to_fit(const WorkerOptions& options, const Hardware& hardware);

// Returns the options to start with.
WorkerOptions require_fit(WorkerOptions options, int ranks, const Backend& backend);

std::string gibibytes(size_t bytes);

}  // namespace gorgon
