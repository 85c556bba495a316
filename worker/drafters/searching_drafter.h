#pragma once

#include "kernels/shared/draft_rows.h"
#include "worker/drafters/drafter.h"
#include "worker/model/vocab_gather.h"

namespace gorgon {

// A drafter that predicts the token after any path. The tree grows from its own probabilities, by one pass
// for each depth. It replaces the draft, so it must come first.
class SearchingDrafter : public Drafter {
 public:
  struct Pass {
    SearchLevel level;
    Matrix logits;  // This rank's share. Where the rows of all passes do not fit, later ones overwrite it.
  };

  std::vector<float> node_chances() const final;
  void propose(const DraftContext& context) final;

  // Of the latest proposal.
  const std::vector<Pass>& passes() const { return passes_; }

 protected:
  struct Reach {
    int depth = kMaxDraftDepth;
    int draft_vocab_size = 0;            // Split over the ranks like the model's vocabulary.
    const TokenId* token_map = nullptr;  // [draft_vocab_size]: real ids, if they are not the same.
    std::vector<float> accuracies;       // A first guess at how often its n-th likeliest token is right.
  };

  SearchingDrafter(Reach reach, const DrafterSetup& setup);

  // Writes this rank's logits for the token after each row. Levels come in order, from the roots down.
  virtual void predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) = 0;

  // For drafters that attend: completes a level's rows. Their KV goes to the spare_pages() from `first_cell`.
  RowBatch place_rows(const DraftContext& context, const SearchLevel& level, DraftSight sight,
                      KvCell first_cell);
  int spare_pages() const { return pages_for(reach_.depth * level_rows()); }

  const VocabSplit& vocab() const { return vocab_; }
  // The most in one pass.
  int level_rows() const { return logits_.rows; }
  Backend& backend() const { return *backend_; }
  Collectives& collectives() const { return *collectives_; }

 private:
  void add_children(const DraftContext& context, const SearchLevel& level);

  Reach reach_;
  int max_drafts_;
  Backend* backend_;
  Collectives* collectives_;
  VocabSplit vocab_;
  Matrix logits_;
  GatheredArray<Candidate> weighed_;
  RowInfo* rows_;
  int32_t* parent_rows_;
  SearchTree* searches_;
  int slot_count_;
  SegmentInfo* segments_;  // [depth, slot]
  std::vector<Pass> passes_;
};

}  // namespace gorgon
