#include "cli/command_table.h"

namespace gorgon {

// Each factory is defined in cli/NAME_command.cpp.

// Serving.

// Batches.

// Evaluation.

// Training.

// Timing.

// Sizing.
std::unique_ptr<Command> make_plan_command();

std::vector<CommandEntry> command_table() {
  return {
      // Serving.

      // Batches.

      // Evaluation.

      // Training.

      // Timing.

      // Sizing.
      {"plan", "Show each rank's memory and KV capacity, from the config alone", make_plan_command},
  };
}

}  // namespace gorgon
