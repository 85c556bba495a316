#include "core/io/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace gorgon::log {
namespace {

spdlog::logger& logger() {
  // Never destroyed: threads may still log while the process exits.
  static auto* const instance = [] {
    auto* made = new spdlog::logger("gorgon", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%T %l: %v");
    return made;
  }();
  return *instance;
}

}  // namespace

void set_rank(int rank) {
  if (rank == 0) return;
  logger().set_level(spdlog::level::err);
  logger().set_pattern("%T %l on rank " + std::to_string(rank) + ": %v");
}

void info(std::string_view message) { logger().log(spdlog::level::info, message); }
void warn(std::string_view message) { logger().log(spdlog::level::warn, message); }
void error(std::string_view message) { logger().log(spdlog::level::err, message); }

}  // namespace gorgon::log
