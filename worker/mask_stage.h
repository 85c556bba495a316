#pragma once

#include <array>
#include <vector>

#include "kernels/shared/logit_rules.h"
#include "worker/drafters/drafter.h"
#include "worker/verifier.h"

namespace gorgon {

// The device's side of grammars: takes a step's masks, drafts what is forced, and reads the drafts back, so
// that the host can make the next step's masks. Every rank holds whole masks.
class MaskStage {
 public:
  MaskStage(const StepLimits& limits, const SlotTable& table, Arena& arena);

  // `sampled_rows` includes the batch's padding.
  RowMasks upload(const StepMasks& masks, int sampled_rows);

  // Queued after the drafters, for the masks last uploaded.
  void draft_forced(const DraftContext& context);

  void start_readback(int readback, const std::vector<Segment>& segments);
  // Once the backend has got that far.
  void add_drafts(int readback, const std::vector<Segment>& segments,
                  std::vector<SegmentResult>& results) const;

 private:
  Backend* backend_;
  SlotTable table_;
  int words_each_;
  size_t capacity_;
  char* device_;  // All parts lie together, since each upload is a gap in the device's work.
  std::vector<char> staged_;
  const ForcedRun* runs_ = nullptr;
  int run_count_ = 0;
  std::array<Buffer, Verifier::kReadbacks> slots_;
};

}  // namespace gorgon
