#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/world.h"

// What a process does before it can run a command.
namespace gorgon {

// Sets up its signals and its standard streams.
void prepare_process();

// Joins the other ranks, with the watchdog at work from the start. The arguments may have a --step-timeout.
void join_world(std::optional<World>& world, const std::vector<std::string>& arguments);

}  // namespace gorgon
