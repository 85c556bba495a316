#pragma once

#include "cli/flags/option_table.h"
#include "launch/engine_flags.h"

namespace gorgon {

// To give a command other defaults, set the fields first. --model is not required here, as a client needs
// none; a Rank asks for it.
void declare_engine(OptionTable& options, EngineFlags& flags);

// For commands that may call a server instead. `changed_by` names the first flag given that a server
// cannot take with a request. The others are --medusa-choices, --attention-window and --sink-tokens.
void declare_engine(OptionTable& options, EngineFlags& flags, std::string& changed_by);
void ask_server_for_tree_and_window(const EngineFlags& flags, SamplingParams& params);

// Just --device, --exchange and --deterministic.
void declare_devices(OptionTable& options, EngineFlags& flags);

void declare_max_input_length(OptionTable& options, EngineFlags& flags);

}  // namespace gorgon
