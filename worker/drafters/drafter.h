#pragma once

#include <vector>

#include "kernels/matrix.h"
#include "kernels/shared/slot_table.h"

namespace gorgon {

// A step, just after verification. All pointers are backend memory.
struct DraftContext {
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  Matrix hidden;                       // Of the sampled rows, after the final norm.
  const int32_t* last_rows = nullptr;  // For each segment, the row of `hidden` behind its newest token.
};

// Proposes trees, and never verifies: a bad drafter costs time, but cannot change an answer.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The estimated chance of each node of its drafts, the root included. The length bounds their size.
  virtual std::vector<float> node_chances() const = 0;

  // Writes Slot::draft for every segment that gained a token. That draft holds what earlier drafters
  // proposed, or just the root. The work is queued on the backend, and may be recorded and replayed.
  virtual void propose(const DraftContext& context) = 0;
};

}  // namespace gorgon
