#pragma once

#include "comm/collectives/collectives.h"
#include "kernels/backend.h"
#include "kernels/shared/selection.h"
#include "worker/model/shard.h"

namespace gorgon {

// How a vocabulary is split over the ranks. Every rank sizes its buffers for the widest share, so that
// gathered parts have equal lengths.
struct VocabSplit {
  Range mine;
  int widest = 0;

  VocabSplit(int vocab_size, const Collectives& ranks)
      : mine(split_range(vocab_size, kVocabUnit, ranks.size(), ranks.rank())),
        widest(split_range(vocab_size, kVocabUnit, ranks.size(), 0).size()) {}

  int tiles() const { return ceil_div(widest, kVocabTile); }

  Matrix allocate_logits(int rows, Arena& arena) const {
    Matrix logits = arena.matrix(rows, widest, DType::F32);
    logits.cols = mine.size();
    return logits;
  }
};

// An array that each rank fills, and then sees for all ranks.
template <class Element>
class GatheredArray {
 public:
  GatheredArray(size_t capacity, Arena& arena, Collectives& collectives)
      : collectives_(&collectives),
        mine_(arena.array<Element>(capacity)),
        all_(collectives.size() == 1 ? mine_ : arena.array<Element>(capacity * collectives.size())) {}

  Element* mine() const { return mine_; }

  // [rank, count]
  Element* gather(size_t count) const {
    if (all_ != mine_) collectives_->all_gather(mine_, all_, count * sizeof(Element));
    return all_;
  }

 private:
  Collectives* collectives_;
  Element* mine_;
  Element* all_;
};

}  // namespace gorgon
