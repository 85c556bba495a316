#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// Messages go to standard error. Prompts and answers never belong in them.
namespace gorgon::log {

enum class Level { Debug, Info, Warning, Error };
enum class Format { Text, Json };

// Ranks other than 0 keep only errors, and sign them.
void set_rank(int rank);
void set_level(Level level);
void set_format(Format format);

// Whether a person on a terminal is reading, for whom a line may be redrawn.
bool is_interactive();

// In text they follow the message as name=value, and in JSON they are keys of their own.
using Fields = std::vector<std::pair<std::string_view, std::variant<std::string_view, int64_t>>>;

void debug(std::string_view message);
void info(std::string_view message, const Fields& fields = {});
void warn(std::string_view message, const Fields& fields = {});
void error(std::string_view message);

}  // namespace gorgon::log
