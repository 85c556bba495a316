#pragma once

#include <string_view>

// Messages go to standard error. Prompts and answers never belong in them.
namespace gorgon::log {

// Ranks other than 0 keep only errors, and sign them.
void set_rank(int rank);

void info(std::string_view message);
void warn(std::string_view message);
void error(std::string_view message);

}  // namespace gorgon::log
