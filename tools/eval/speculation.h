#pragma once

#include <optional>

#include "tools/eval/runner.h"

// How much speculation gains, and that it changes nothing.
namespace gorgon::eval {

struct AcceptanceOptions {
  bool all_turns = false;
  bool per_category = false;
  std::optional<int> chain_depth;        // Set if the drafts are a chain; ModelOpt's AR is then measured too.
  std::optional<double> ar_lower_bound;  // On ModelOpt's AR if that is measured, else on tokens per step.
};

Verdict measure_acceptance(Runner& runner, const AcceptanceOptions& options);

// Answers every sample's first turn with speculation off, then on.
Verdict measure_identity(Runner& runner, bool require_identical);

}  // namespace gorgon::eval
