#pragma once

#include <memory>
#include <string_view>

#include "cli/flags/option_table.h"
#include "comm/world.h"
#include "launch/exit_code.h"

namespace gorgon {

struct Invocation {
  World& world;
  bool json = false;  // Print the result as one JSON object.

  // Writes to standard output and flushes, on rank 0 alone. It adds no newline.
  void print(std::string_view text) const;
};

// A subcommand. Every rank runs it, and rank 0's exit code is the job's. An exception on any rank ends
// all ranks with one message; World::together() makes that end an orderly one.
class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(OptionTable& options) = 0;
  // Whether run() sees to stop signals (comm/stop_signal.h). Otherwise they kill the process.
  virtual bool winds_down() const { return false; }
  virtual ExitCode run(const Invocation& invocation) = 0;
};

// The whole life of a program that is one command, such as a test tool. Returns main()'s result.
int run_program(Command& command, int argc, char** argv);

}  // namespace gorgon
