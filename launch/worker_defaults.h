#pragma once

#include "launch/engine_flags.h"
#include "worker/worker_options.h"

namespace gorgon {

// Downloads what the flags name, and fills in the default heads and drafter. Throws InputError.
WorkerOptions resolve_worker_options(const EngineFlags& flags);

// For when --drafter is not given. `heads` may be empty.
std::vector<DrafterKind> default_drafters(const WorkerOptions& options);

}  // namespace gorgon
