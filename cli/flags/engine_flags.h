#pragma once

#include "cli/flags/option_table.h"
#include "launch/engine_flags.h"

namespace gorgon {

// To give a command other defaults, set the fields first. --model is not required here, as a client needs
// none; a Rank asks for it.
void declare_engine(OptionTable& options, EngineFlags& flags);

// Just --device, --exchange and --deterministic.
void declare_devices(OptionTable& options, EngineFlags& flags);

void declare_max_input_length(OptionTable& options, EngineFlags& flags);

}  // namespace gorgon
