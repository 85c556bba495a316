#pragma once

#include <memory>

#include "kernels/shared/eagle_ops.h"
#include "worker/drafters/drafter.h"
#include "worker/drafters/eagle/eagle_weights.h"
#include "worker/model/vocab_gather.h"

namespace gorgon {

// Grows a tree with EAGLE-3's layer, one pass for each depth. It replaces the draft, so it must come first.
//
// Each cell of the scheduler's pages also holds that position's feature, and the layer's KV for its token
// and the feature before it. So a sequence can go on from any cached position, whoever computed it.
class EagleDrafter : public Drafter {
 public:
  struct Pass {
    EagleLevel level;
    Matrix logits;  // This rank's share. Where the rows of all passes do not fit, later ones overwrite it.
  };

  EagleDrafter(EagleWeights weights, const StepLimits& limits, int positions, int max_drafts,
               DType activations, Arena& arena, Collectives& collectives);

  std::vector<float> node_chances() const override;
  DrafterNeeds needs() const override;
  std::vector<KvWords> allocate_pages(int pages, Arena& arena) override;
  void follow(const RowBatch& batch) override;
  void propose(const DraftContext& context) override;

  // Of the latest proposal.
  const std::vector<Pass>& passes() const { return passes_; }

 private:
  int spare_pages() const { return ceil_div(kMaxDraftDepth * level_rows_, kPageTokens); }
  EagleLevel level_at(int depth, int width, int segment_count) const;
  void load_features(const RowBatch& batch);
  Matrix join_embeddings(const RowBatch& batch);
  void add_children(const EagleLevel& level, const RowBatch& batch);

  EagleWeights weights_;
  StepLimits limits_;
  int max_drafts_;
  int level_rows_;  // The most in one pass.
  int max_rows_;    // In a pass or a step.
  Backend* backend_;
  Collectives* collectives_;
  VocabSplit vocab_;

  Decoder decoder_;
  Matrix tapped_;
  Matrix new_features_;
  ProductInput joined_;
  Matrix logits_;
  GatheredArray<Candidate> weighed_;
  RowInfo* rows_;
  SegmentInfo* segments_;
  EagleSearch* searches_;
  int32_t* parent_rows_;
  const int32_t* same_rows_;
  std::vector<Pass> passes_;

  std::unique_ptr<KvCache> cache_;
  KvCell first_spare_cell_ = 0;
  Matrix features_;
};

}  // namespace gorgon
