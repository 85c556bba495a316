#pragma once

#include "kernels/backend.h"
#include "worker/drafters/drafter.h"

namespace gorgon {

// Drafts what followed earlier occurrences of a sequence's ending. It needs no weights.
class NgramDrafter : public Drafter {
 public:
  // `earlier_chances` describes the drafts that it merges into.
  NgramDrafter(Backend& backend, std::vector<float> earlier_chances, int max_drafts);

  std::vector<float> node_chances() const override { return chances_; }
  void propose(const DraftContext& context) override;

 private:
  Backend* backend_;
  std::vector<float> chances_;
};

std::unique_ptr<Drafter> make_ngram_drafter(const DrafterSetup& setup);

}  // namespace gorgon
