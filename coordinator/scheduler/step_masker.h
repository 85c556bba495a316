#pragma once

#include <optional>
#include <span>
#include <vector>

#include "coordinator/guidance/mask_maker.h"
#include "coordinator/scheduler/step_planner.h"

namespace gorgon {

// Makes a step's masks in the time that its forward pass takes. Drafts that there is no time for are not
// verified. A sequence whose own mask is late sits the step out, and gets its next masks between steps.
class StepMasker {
 public:
  explicit StepMasker(const StepLimits& limits) : limits_(limits) {}

  StepMasks masks_for(const std::vector<PlannedSegment>& segments, Roster& roster);

  // After a sequence with guidance has grown.
  void follow(Sequence& sequence, std::vector<DraftNode> draft);

  void observe_step(double seconds);

  bool is_walking() const { return maker_.is_walking(); }
  void wait_briefly() { maker_.wait_briefly(); }

 private:
  const StepLimits& limits_;
  MaskMaker maker_;
  double step_seconds_ = 0;
};

// A beam goes on from its parent's place in the grammar.
void fork_guidance(Sequence& child, const Sequence& parent);

// Right after masks_for(): the tokens that must end the answer, if it need not wait for them.
std::span<const TokenId> forced_rest(const Sequence& sequence);

// Set if the sequence's last masks could not be made, so that what it drew is of no use.
std::optional<RequestError> grammar_failure(const Sequence& sequence);

}  // namespace gorgon
