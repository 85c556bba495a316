#pragma once

#include <string>
#include <vector>

#include "core/io/report.h"

namespace gorgon::eval {

// What an evaluation found.
struct Verdict {
  Report report;
  std::vector<std::string> misses;  // Each is a reason for exit code 1.
};

}  // namespace gorgon::eval
