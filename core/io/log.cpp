#include "core/io/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <nlohmann/json.hpp>

namespace gorgon::log {
namespace {

std::atomic<int> own_rank{0};
std::atomic<Level> least_level{Level::Info};
std::atomic<Format> line_format{Format::Text};

std::string pattern() {
  const std::string rank = std::to_string(own_rank);
  if (line_format == Format::Json)
    return R"({"time":"%Y-%m-%dT%T.%e%z","level":"%l","rank":)" + rank + ",%v}";
  return own_rank == 0 ? "%Y-%m-%d %T %l: %v" : "%Y-%m-%d %T %l on rank " + rank + ": %v";
}

spdlog::logger& logger() {
  // Never destroyed: threads may still log while the process exits.
  static auto* const instance = [] {
    auto* made = new spdlog::logger("gorgon", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_level(spdlog::level::debug);
    made->set_pattern(pattern());
    return made;
  }();
  return *instance;
}

std::string literal(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

std::string literal(int64_t number) { return std::to_string(number); }

void write(Level level, std::string_view message, const Fields& fields = {}) {
  if (level < (own_rank == 0 ? least_level.load() : Level::Error)) return;
  const bool json = line_format == Format::Json;
  std::string line = json ? R"("message":)" + literal(message) : std::string(message);
  for (const auto& [name, value] : fields) {
    line += json ? "," + literal(name) + ":" : " " + std::string(name) + "=";
    line += std::visit([](auto held) { return literal(held); }, value);
  }
  constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                               spdlog::level::err};
  logger().log(kLevels.at(static_cast<size_t>(level)), std::string_view(line));
}

}  // namespace

void set_rank(int rank) {
  own_rank = rank;
  logger().set_pattern(pattern());
}

void set_level(Level level) { least_level = level; }

void set_format(Format format) {
  line_format = format;
  logger().set_pattern(pattern());
}

bool is_interactive() {
  return line_format == Format::Text && least_level <= Level::Info && isatty(STDERR_FILENO) != 0;
}

void debug(std::string_view message) { write(Level::Debug, message); }
void info(std::string_view message, const Fields& fields) { write(Level::Info, message, fields); }
void warn(std::string_view message, const Fields& fields) { write(Level::Warning, message, fields); }
void error(std::string_view message) { write(Level::Error, message); }

}  // namespace gorgon::log
