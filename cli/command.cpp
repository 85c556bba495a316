#include "cli/command.h"

#include <algorithm>
#include <cstdio>
#include <system_error>

#include "cli/command_table.h"
#include "cli/flags/advice.h"
#include "cli/start_up.h"
#include "comm/launcher.h"
#include "comm/stop_signal.h"
#include "comm/watchdog.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

using Arguments = std::vector<std::string>;

using Program = std::function<ExitCode(World&)>;

void declare_log(OptionTable& options) {
  using log::Format;
  using log::Level;
  const Choices<Level> levels{
      {"debug", Level::Debug}, {"info", Level::Info}, {"warning", Level::Warning}, {"error", Level::Error}};
  const Choices<Format> formats{{"text", Format::Text}, {"json", Format::Json}};
  options
      .add_parsed("log-format", "How to write the log",
                  [=](const std::string& text) { log::set_format(parse_choice(text, formats)); })
      .value_name(names_of(formats))
      .default_text = "text";
  options
      .add_parsed("log-level", "The least level to log",
                  [=](const std::string& text) { log::set_level(parse_choice(text, levels)); })
      .value_name(names_of(levels))
      .default_text = "info";
}

// Flags and signals are seen to before the ranks meet, which can take long. A bad flag is reported after
// that, so that it is reported once.
Program prepare_command(Command& command, const std::string& name, const std::string& summary,
                        const Arguments& arguments) {
  if (command.winds_down()) catch_stop_signals();
  bool json = false;
  OptionTable options;
  options.add("json", json, "Print the result as one JSON object");
  declare_log(options);
  command.declare(options);
  std::optional<std::string> help;
  std::exception_ptr mistake;
  try {
    help = options.parse(name, summary, arguments);
  } catch (const std::exception&) {
    mistake = std::current_exception();
  }
  return [=, &command](World& world) {
    world.together([&] {
      if (mistake) std::rethrow_exception(mistake);
    });
    const Invocation invocation{world, json};
    if (!help) return command.run(invocation);
    invocation.print(*help);
    return ExitCode::Done;
  };
}

std::string overview(const std::vector<CommandEntry>& commands) {
  std::string text = "Usage: gorgon COMMAND [OPTIONS], alone or under mpirun or srun\n\nCommands:\n";
  for (const auto& command : commands) text += fmt::format("  {:<18}{}\n", command.name, command.summary);
  return text + "\n`gorgon COMMAND --help` lists a command's options.\n";
}

// `name` is all the words before the first flag.
std::string complaint_about(const std::string& name, const std::vector<CommandEntry>& commands) {
  if (name.empty()) return "no command was given";
  std::vector<std::string> names;
  for (const CommandEntry& command : commands) names.push_back(command.name);
  std::string nearest = nearest_name(name, names);
  if (nearest.empty()) nearest = nearest_name(name.substr(0, name.find(' ')), names);
  return fmt::format("'{}' is not a command{}", name,
                     nearest.empty() ? "" : "; the nearest is `" + nearest + "`");
}

// `command` is given the one that is chosen, which must outlive the program.
Program choose_program(const std::vector<CommandEntry>& commands, const Arguments& arguments,
                       std::unique_ptr<Command>& command) {
  const auto printing = [](const std::string& text) {
    return [text](World& world) {
      Invocation{world}.print(text);
      return ExitCode::Done;
    };
  };
  std::string name;
  bool wants_help = false;
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (*word == "--version") return printing("gorgon " GORGON_VERSION "\n");
    if (*word == "--help" || *word == "-h" || *word == "help") {
      wants_help = true;
      continue;
    }
    if (word->starts_with('-')) break;
    name += (name.empty() ? "" : " ") + *word;
    std::ranges::replace(name, '_', '-');
    const auto entry = std::ranges::find(commands, name, &CommandEntry::name);
    if (entry != commands.end()) {
      command = entry->make();
      return prepare_command(*command, "gorgon " + name, entry->summary,
                             wants_help ? Arguments{"--help"} : Arguments(word + 1, arguments.end()));
    }
  }
  if (wants_help) return printing(overview(commands));
  return [text = complaint_about(name, commands) + "\n" + overview(commands)](World& world) {
    world.together([&] { throw InputError(text); });
    return ExitCode::BadInput;
  };
}

int agreed_exit_code(World& world, const Program& program) {
  int exit_code = 0;
  try {
    exit_code = static_cast<int>(program(world));
  } catch (const std::exception& error) {
    if (!world.agreed_to_fail() || world.watchdog().failed()) throw;
    if (world.is_leader()) log::error(error.what());
    exit_code = exit_code_of(error);
  }
  world.watchdog().stay_on_signal();
  // A gather, so that no rank stops its heartbeat while another is still at work.
  return std::stoi(world.all_gather(std::to_string(exit_code)).front());
}

int run_in_world(const Program& program, const Arguments& arguments) {
  std::optional<World> world;
  try {
    join_world(world, arguments);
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
  prepare_process();
  const Arguments arguments(argv + 1, argv + argc);
  return run_in_world(prepare_command(command, argv[0], "", arguments), arguments);
}

int run_commands(const std::vector<CommandEntry>& commands, int argc, char** argv) {
  prepare_process();
  const Arguments arguments(argv + 1, argv + argc);
  std::unique_ptr<Command> command;
  return run_in_world(choose_program(commands, arguments, command), arguments);
}

}  // namespace gorgon
