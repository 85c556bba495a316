#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/command.h"

namespace gorgon {

struct CommandEntry {
  std::string name;  // One word or two: "serve", "eval acceptance".
  std::string summary;
  std::unique_ptr<Command> (*make)();
};

// In the order of the help.
std::vector<CommandEntry> command_table();

// Like run_program(), for a program whose first arguments choose a command.
int run_commands(const std::vector<CommandEntry>& commands, int argc, char** argv);

}  // namespace gorgon
