#pragma once

#include <filesystem>
#include <memory>

#include "worker/drafters/drafter.h"

// Heads that carry a state down each path, so that a guess knows the guesses before it. They come in two
// layouts: Gorgon's own (gated_drafter.h), and Apple's ReDrafter (redrafter.h).
namespace gorgon {

bool describes_recurrent_heads(const std::filesystem::path& heads);

// With random weights, it is shaped like the config in --heads, or else as train-heads would make it.
// Throws InputError, naming the file and the cause.
std::unique_ptr<Drafter> make_recurrent_drafter(const DrafterSetup& setup);

}  // namespace gorgon
