#pragma once

#include <functional>

#include "coordinator/engine.h"
#include "launch/exit_code.h"
#include "launch/rank.h"

namespace gorgon {

// Runs on rank 0 alone, on a thread of its own. Engine::info() has the tokenizer and the chat template.
// Requests that are still open when it returns end with Unavailable; so do all if the job fails, and
// the body should then return soon.
using EngineBody = std::function<ExitCode(Engine&)>;

// Every rank calls it: rank 0 runs an engine over all ranks' workers until the body returns, and every
// rank gets the body's result. The worker is idle afterwards, and may be used again.
ExitCode with_engine(const Rank& rank, Worker& worker, const EngineBody& body);

// The same, with a Worker of its own.
ExitCode with_engine(const Rank& rank, const EngineBody& body);

// The same, with a Rank and a Worker of its own.
ExitCode with_engine(World& world, const EngineFlags& flags, const EngineBody& body);

}  // namespace gorgon
