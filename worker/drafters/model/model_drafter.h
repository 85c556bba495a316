#pragma once

#include "worker/drafters/drafter.h"

namespace gorgon {

// A small model with the same vocabulary drafts. Every rank holds all of it, so its layers need no exchange.
// Its KV lives in the scheduler's pages, and is computed only for tokens that were accepted.
std::unique_ptr<Drafter> make_model_drafter(const DrafterSetup& setup);

}  // namespace gorgon
