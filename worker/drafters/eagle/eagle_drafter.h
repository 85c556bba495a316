#pragma once

#include <memory>

#include "worker/drafters/eagle/eagle_weights.h"
#include "worker/drafters/searching_drafter.h"

namespace gorgon {

// Predicts with EAGLE-3's layer.
//
// Each cell of the scheduler's pages also holds that position's feature, and the layer's KV for its token
// and the feature before it. So a sequence can go on from any cached position, whoever computed it.
class EagleDrafter : public SearchingDrafter {
 public:
  EagleDrafter(const EagleWeights& weights, const DrafterSetup& setup);

  DrafterNeeds needs() const override;
  std::vector<KvWords> allocate_pages(int pages, Arena& arena) override;
  void follow(const RowBatch& batch) override;

 private:
  void predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) override;
  void load_parents(const SearchLevel& level);
  void load_features(const RowBatch& batch);
  Matrix join_embeddings(const RowBatch& batch);

  EagleWeights weights_;
  int max_rows_;  // In a pass or a step.

  Decoder decoder_;
  Matrix tapped_;
  Matrix new_features_;
  ProductInput joined_;
  const int32_t* same_rows_;

  std::unique_ptr<KvCache> cache_;
  KvCell first_spare_cell_ = 0;
  Matrix features_;
};

std::unique_ptr<Drafter> make_eagle_drafter(const DrafterSetup& setup);

}  // namespace gorgon
