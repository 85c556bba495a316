#pragma once

#include "launch/engine_flags.h"
#include "worker/worker_options.h"

namespace gorgon {

// Downloads what the flags name, and fills in the default heads and drafter. Throws InputError.
WorkerOptions resolve_worker_options(const EngineFlags& flags);

// Those of --drafter, or those that the options' heads and draft model call for. Throws InputError.
std::vector<DrafterKind> choose_drafters(const EngineFlags& flags, const WorkerOptions& options);

}  // namespace gorgon
