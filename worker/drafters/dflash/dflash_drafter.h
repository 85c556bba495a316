#pragma once

#include "worker/drafters/drafter.h"

namespace gorgon {

// DFlash predicts a block of positions in one pass, over KV that it makes from the model's hidden states. The
// tree grows from the block's probabilities, with DSpark's bias for each node's parent if there is one.
std::unique_ptr<Drafter> make_dflash_drafter(const DrafterSetup& setup);

}  // namespace gorgon
