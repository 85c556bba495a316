#pragma once

#include "worker/drafters/drafter.h"

namespace gorgon {

// Lookahead decoding: part of each tree is a Jacobi iteration, whose n-grams later trees verify.
std::unique_ptr<Drafter> make_lookahead_drafter(const DrafterSetup& setup);

}  // namespace gorgon
