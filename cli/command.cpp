#include "cli/command.h"

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <system_error>

#include "cli/command_table.h"
#include "comm/launcher.h"
#include "comm/watchdog.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

using Arguments = std::vector<std::string>;

ExitCode run_command(Command& command, const std::string& name, const std::string& summary,
                     const Arguments& arguments, World& world) {
  Invocation invocation{world};
  OptionTable options;
  options.add("json", invocation.json, "Print the result as one JSON object");
  command.declare(options);
  std::optional<std::string> help;
  world.together([&] { help = options.parse(name, summary, arguments); });
  if (!help) return command.run(invocation);
  invocation.print(*help);
  return ExitCode::Done;
}

std::string overview(const std::vector<CommandEntry>& commands) {
  std::string text = "Usage: gorgon COMMAND [OPTIONS], alone or under mpirun or srun\n\nCommands:\n";
  for (const auto& command : commands) text += fmt::format("  {:<18}{}\n", command.name, command.summary);
  return text + "\n`gorgon COMMAND --help` lists a command's options.\n";
}

ExitCode choose_and_run(const std::vector<CommandEntry>& commands, const Arguments& arguments, World& world) {
  std::string name;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (*word == "--help" || *word == "-h" || *word == "help" || *word == "--version") {
      Invocation{world}.print(*word == "--version" ? "gorgon " GORGON_VERSION "\n" : overview(commands));
      return ExitCode::Done;
    }
    if (word->starts_with('-')) break;
    name += (name.empty() ? "" : " ") + *word;
    std::ranges::replace(name, '_', '-');
    const auto entry = std::ranges::find(commands, name, &CommandEntry::name);
    if (entry != commands.end()) {
      return run_command(*entry->make(), "gorgon " + name, entry->summary, {word + 1, arguments.end()},
                         world);
    }
  }
  const std::string problem = name.empty() ? "no command was given" : "'" + name + "' is not a command";
  world.together([&] { throw InputError(problem + "\n" + overview(commands)); });
  return ExitCode::BadInput;
}

int agreed_exit_code(World& world, const std::function<ExitCode(World&)>& program) {
  int exit_code = 0;
  try {
    exit_code = static_cast<int>(program(world));
  } catch (const std::exception& error) {
    if (!world.agreed_to_fail() || world.watchdog().failed()) throw;
    if (world.is_leader()) log::error(error.what());
    exit_code = exit_code_of(error);
  }
  // A gather, so that no rank stops its heartbeat while another is still at work.
  return std::stoi(world.all_gather(std::to_string(exit_code)).front());
}

int run_in_world(const std::function<ExitCode(World&)>& program) {
  // A closed pipe or a file at its size limit is an error to report, not a silent death.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::optional<World> world;
  try {
    world.emplace();
    const int exit_code = agreed_exit_code(*world, program);
    world->watchdog().finish(exit_code);
    return exit_code;
  } catch (const std::exception& error) {
    if (world) {
      world->watchdog().fail(error);
      world->watchdog().exit();
    }
    if (slurm_task() == 0) log::error(error.what());
    return exit_code_of(error);
  }
}

}  // namespace

void Invocation::print(std::string_view text) const {
  if (!world.is_leader()) return;
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write to standard output");
  }
}

int run_program(Command& command, int argc, char** argv) {
  return run_in_world([&](World& world) {
    return run_command(command, argv[0], "", {argv + 1, argv + argc}, world);
  });
}

int run_commands(const std::vector<CommandEntry>& commands, int argc, char** argv) {
  return run_in_world([&](World& world) { return choose_and_run(commands, {argv + 1, argv + argc}, world); });
}

}  // namespace gorgon
