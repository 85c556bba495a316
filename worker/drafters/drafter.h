#pragma once

#include <vector>

#include "kernels/shared/slot_table.h"
#include "worker/model/model.h"
#include "worker/worker_options.h"

namespace gorgon {

// A step, just after verification. All pointers are backend memory.
struct DraftContext {
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  Matrix hidden;                       // Of the sampled rows, after the final norm.
  const int32_t* last_rows = nullptr;  // For each segment, the row of `hidden` behind its newest token.
  int nodes = kMaxTreeNodes;           // The most that the next step will verify, with the root.
  RowBatch batch = {};
  const Outcome* outcomes = nullptr;  // By sampled row: the token drawn after it, even if it was refused.
  TreeReach own_trees = {};           // Of the sequences that came with one.
};

struct DrafterNeeds {
  std::vector<LayerTap> taps;
  size_t page_bytes = 0;   // What allocate_pages() takes for each page,
  size_t spare_bytes = 0;  // and on top of that.
};

// What a drafter is made from. Making one calls no collective.
struct DrafterSetup {
  const WorkerOptions& options;
  const Model& model;
  const StepLimits& limits;
  int positions = 0;  // No slot reaches it.
  Arena& weights;
  Arena& workspace;
  Collectives& collectives;
  std::vector<float> earlier_chances = {1};  // Of the drafts that it will find.

  Matrix activations(int rows, int cols) const {
    return workspace.matrix(rows, cols, model.precision().activations);
  }
  int max_drafts() const { return options.max_draft_len > 0 ? options.max_draft_len : kMaxTreeNodes - 1; }
};

// Proposes trees, and never verifies: a bad drafter costs time, but cannot change an answer.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The estimated chance of each node of its drafts, the root included. The length bounds their size.
  virtual std::vector<float> node_chances() const = 0;

  virtual TreeChoice tree_choice() const { return {}; }

  virtual DrafterNeeds needs() const { return {}; }

  // Its own state for every cell of the scheduler's pages, which is then shared, copied and compacted with
  // the KV. So a cell's state may depend on no later token.
  virtual std::vector<KvWords> allocate_pages(int /*pages*/, Arena& /*arena*/) { return {}; }

  // Writes that state for a step's rows. It runs after every forward pass, whether or not the step drafts,
  // and may be recorded and replayed with it.
  virtual void follow(const RowBatch& /*batch*/) {}

  // The same after every verification, for state that only accepted tokens need.
  virtual void follow_accepted(const DraftContext& /*context*/) {}

  // Writes Slot::draft for every segment that gained a token. That draft holds what earlier drafters
  // proposed, or just the root. The work is queued on the backend, and must not wait for it.
  virtual void propose(const DraftContext& context) = 0;
};

}  // namespace gorgon
