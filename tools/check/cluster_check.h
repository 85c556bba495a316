#pragma once

#include <exception>
#include <string>
#include <vector>

#include "comm/problems.h"
#include "core/io/report.h"
#include "launch/engine_flags.h"

namespace gorgon {

struct CheckResult {
  bool ok = true;  // The ranks connected, and no exchange gave a wrong sum.
  std::vector<Problem> problems;
  Report report;             // All but those two.
  std::exception_ptr fatal;  // To throw once the report is out: other ranks may be stuck.
};

// Starts the ranks as a model of this width would, tests their exchange and times it. Every rank calls it.
CheckResult check_cluster(World& world, const EngineFlags& flags, int width);

}  // namespace gorgon
