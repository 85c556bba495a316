#pragma once

#include <vector>

#include "coordinator/scheduler/roster.h"
#include "coordinator/scheduler/tree_sizer.h"

namespace gorgon {

// What the scheduler remembers of a segment until its result comes.
struct PlannedSegment {
  Lease lease;
  Segment segment;
  int prompt_scores = 0;  // Sampled rows that only score the prompt; the others draw tokens.

  // The most positions that it can confirm.
  int growth() const;
  bool draws() const { return segment.sampled_rows > prompt_scores; }
};

struct PlannedStep {
  StepPlan plan;
  std::vector<PlannedSegment> segments;  // In the plan's order.
  StepShape shape;
  bool awaits_masks = false;
  std::vector<RequestId> started;  // Requests that run for the first time.
};

// Spends one step's rows: on decoding first, then on prompts, oldest first. The plan has no segments if
// nothing can run now.
PlannedStep plan_step(Roster& roster, const TreeSizer& sizer, const StepLimits& limits, int64_t step_number);

}  // namespace gorgon
