#include "worker/drafters/ngram/ngram_drafter.h"

#include <algorithm>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {

NgramDrafter::NgramDrafter(Backend& backend, std::vector<float> earlier_chances, int max_drafts)
    : backend_(&backend), chances_(std::move(earlier_chances)) {
  // Only a first guess, for a match of one token: the scheduler goes by what is really accepted.
  for (int lookup = 0; lookup < MergeLookups::kLookups; ++lookup) {
    float chance = 1.0F / static_cast<float>(1 << lookup);
    for (int depth = 1; depth <= kMaxDraftDepth; ++depth) {
      chance *= MergeLookups::chance_of(static_cast<float>(depth));
      chances_.push_back(chance);
    }
  }
  std::ranges::sort(chances_, std::greater{});
  chances_.resize(std::min<size_t>(chances_.size(), max_drafts + 1));
}

void NgramDrafter::propose(const DraftContext& context) {
  backend_->run({MergeLookups{.table = context.table,
                              .segments = context.segments,
                              .verdicts = context.verdicts,
                              .segment_count = context.segment_count,
                              .node_limit = std::min(context.nodes, static_cast<int>(chances_.size()))}});
}

std::unique_ptr<Drafter> make_ngram_drafter(const DrafterSetup& setup) {
  return std::make_unique<NgramDrafter>(setup.workspace.backend(), setup.earlier_chances, setup.max_drafts());
}

}  // namespace gorgon
