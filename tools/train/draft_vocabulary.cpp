#include "tools/train/draft_vocabulary.h"

#include <utility>

namespace gorgon {

DraftVocabulary::DraftVocabulary(std::vector<TokenId> tokens, const Model& model, Arena& arena,
                                 Collectives& collectives)
    : real_ids(std::move(tokens)), size(model.config().vocab_size), projection(model.lm_head()) {
  if (!is_truncated()) return;
  size = static_cast<int>(real_ids.size());
  std::vector<RowInfo> rows(size);
  for (int row = 0; row < size; ++row) rows[row].token = real_ids[row];
  whole_projection = arena.matrix(size, projection.cols, model.precision().activations);
  arena.backend().embed(model.lm_head(), model.shard().vocab.begin, arena.copy_of(rows), whole_projection);
  collectives.all_reduce(whole_projection);
  projection = whole_projection.slice(split_range(size, kVocabUnit, collectives.size(), collectives.rank()));
  token_map = arena.copy_of(real_ids);
}

}  // namespace gorgon
