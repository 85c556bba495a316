#include "cli/start_up.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <thread>

#include "comm/watchdog.h"
#include "core/io/log.h"
#include "launch/engine_flags.h"

namespace gorgon {
namespace {

// A timeout that suits a step may be too short for all processes to start.
constexpr double kShortestJoinSeconds = 10;
constexpr double kLongestJoinSeconds = 1e6;

// The command's own table checks the value.
double step_timeout_in(const std::vector<std::string>& arguments) {
  double seconds = EngineFlags().step_timeout;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const std::string& word = arguments[index];
    if (!word.starts_with("--step-timeout") && !word.starts_with("--step_timeout")) continue;
    const size_t equals = word.find('=');
    if (equals == std::string::npos && index + 1 == arguments.size()) break;
    seconds =
        std::strtod(equals == std::string::npos ? arguments[index + 1].c_str() : &word[equals + 1], nullptr);
  }
  return seconds > 0 ? seconds : 0;
}

}  // namespace

void prepare_process() {
  // A closed pipe or a file at its size limit is an error to report, not a silent death.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // The next file to be opened would take a closed stream's number, and get all that is meant for that.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

void join_world(std::optional<World>& world, const std::vector<std::string>& arguments) {
  const double timeout = step_timeout_in(arguments);
  // MPI's start waits for every rank, and the watchdog needs MPI.
  const std::jthread timer([timeout](const std::stop_token& joined) {
    if (timeout == 0) return;
    const double patience = std::clamp(timeout, kShortestJoinSeconds, kLongestJoinSeconds);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, joined, std::chrono::duration<double>(patience),
                                           [] { return false; });
    if (joined.stop_requested()) return;
    log::error(
        fmt::format("a rank has not joined the job within {} s (--step-timeout {})", patience, timeout));
    _exit(1);
  });
  world.emplace();
  world->watchdog().set_timeout(timeout);
}

}  // namespace gorgon
