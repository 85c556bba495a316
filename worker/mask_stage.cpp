#include "worker/mask_stage.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/shared/ops.h"

namespace gorgon {

MaskStage::MaskStage(const StepLimits& limits, const SlotTable& table, Arena& arena)
    : backend_(&arena.backend()),
      table_(table),
      words_each_(mask_words(limits.vocab_size)),
      capacity_((words_each_ + 1) * sizeof(uint32_t) * limits.max_sampled_rows +
                sizeof(ForcedRun) * kMaxForcedRuns * limits.slot_count),
      device_(arena.array<char>(capacity_)) {
  for (Buffer& slots : slots_) slots = backend_->allocate_host(limits.slot_count * sizeof(Slot));
}

RowMasks MaskStage::upload(const StepMasks& masks, int sampled_rows) {
  std::vector<int32_t> indices = masks.row_masks;
  indices.resize(sampled_rows, kNoMask);

  staged_.clear();
  const auto stage = [&]<class Element>(const std::vector<Element>& part) {
    const auto* place = reinterpret_cast<const Element*>(device_ + staged_.size());
    const auto* bytes = reinterpret_cast<const char*>(part.data());
    staged_.insert(staged_.end(), bytes, bytes + part.size() * sizeof(Element));
    return place;
  };
  const RowMasks placed{stage(indices), stage(masks.words), words_each_};
  runs_ = stage(masks.forced_runs);
  run_count_ = static_cast<int>(masks.forced_runs.size());
  if (staged_.size() > capacity_) throw std::logic_error("a step's masks pass the step limits");
  backend_->upload(device_, staged_.data(), staged_.size());
  return placed;
}

void MaskStage::draft_forced(const DraftContext& context) {
  if (run_count_ == 0) return;
  backend_->run({MergeForced{.table = table_,
                             .segments = context.segments,
                             .verdicts = context.verdicts,
                             .segment_count = context.segment_count,
                             .runs = runs_,
                             .run_count = run_count_,
                             .node_limit = context.nodes}});
}

void MaskStage::start_readback(int readback, const std::vector<Segment>& segments) {
  const auto [first, last] = std::ranges::minmax(segments, {}, &Segment::slot);
  const auto begin = static_cast<size_t>(first.slot);
  backend_->download(static_cast<Slot*>(slots_.at(readback).get()) + begin, table_.slots + begin,
                     (static_cast<size_t>(last.slot) + 1 - begin) * sizeof(Slot));
}

void MaskStage::add_drafts(int readback, const std::vector<Segment>& segments,
                           std::vector<SegmentResult>& results) const {
  const auto* slots = static_cast<const Slot*>(slots_.at(readback).get());
  for (size_t index = 0; index < segments.size(); ++index) {
    const DraftTree& draft = slots[static_cast<int>(segments[index].slot)].draft;
    for (int node = 1; node < draft.count; ++node)
      results[index].draft.push_back({draft.token(node), draft.parent(node)});
  }
}

}  // namespace gorgon
