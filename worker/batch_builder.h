#pragma once

#include <vector>

#include "core/step.h"
#include "kernels/shared/slot_table.h"
#include "worker/model/model.h"

namespace gorgon {

// Owns the device's SlotTable, and turns plans into the rows of forward passes.
class BatchBuilder {
 public:
  BatchBuilder(const StepLimits& limits, Arena& arena);

  // Applies the plan's admissions and page changes, and uploads its segments. With `round_sizes`, the
  // batch is padded to one of few sizes if the limits allow, so that a recording of it serves many plans.
  RowBatch stage(const StepPlan& plan, const KvCache& cache, bool round_sizes);

  // Queues the work that fills the staged batch's rows. It uploads nothing, so it can be recorded.
  void derive_rows(const RowBatch& batch);

  const SlotTable& table() const { return table_; }
  const PlacedSegment* segments() const { return segments_; }
  const SampledRow* sampled() const { return sampled_; }
  const SamplerSettings& sampler(SlotId slot) const { return samplers_[static_cast<int>(slot)]; }
  // Over the staged segments that have one.
  TreeReach own_trees() const;

 private:
  void admit(const Admission& admission);
  void change_pages(const StepPlan& plan, const KvCache& cache);
  RowBatch place(const std::vector<Segment>& segments, bool round_sizes);
  RowBatch lay_out(const std::vector<Segment>& segments, bool round_sizes);
  bool fits(const RowBatch& batch) const;

  template <class Element>
  void upload(Element* target, const Element* host, size_t count) {
    if (count > 0) backend_->upload(target, host, count * sizeof(Element));
  }

  Backend* backend_;
  StepLimits limits_;
  std::vector<SamplerSettings> samplers_;  // The host's copy.
  std::vector<TreeReach> tree_reaches_;    // Likewise, by slot.
  std::vector<PlacedSegment> uploaded_;    // Likewise, of `segments_`.
  std::vector<PlacedSegment> placed_;
  SlotTable table_;
  PageEdit* edits_;
  PageCopy* copies_;
  PlacedSegment* segments_;
  SegmentInfo* segment_infos_;
  RowInfo* rows_;
  SampledRow* sampled_;
  int32_t* sampled_sources_;
};

// How many positions a slot's tables, and the table of rotations, must cover.
int slot_positions(const StepLimits& limits);

}  // namespace gorgon
