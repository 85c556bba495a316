#include "cli/command_table.h"

namespace gorgon {

// Each factory is defined in cli/NAME_command.cpp.

// Serving.

// Batches.

// Evaluation.

// Training.

// Timing.

// Sizing.

std::vector<CommandEntry> command_table() {
  return {
      // Serving.

      // Batches.

      // Evaluation.

      // Training.

      // Timing.

      // Sizing.
  };
}

}  // namespace gorgon
