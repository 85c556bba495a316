#include "tools/train/trained_heads.h"

#include <utility>

namespace gorgon {
namespace {

Parameter zero_parameter(Arena& arena, int rows, int cols) {
  const auto zeros = [&] { return arena.matrix(rows, cols, DType::F32); };
  return {zeros(), zeros(), zeros()};
}

Matrix gather_rows(const Matrix& lm_head, TokenId first_token, const std::vector<TokenId>& tokens,
                   DType activations, Arena& arena, Collectives& collectives) {
  std::vector<RowInfo> rows(tokens.size());
  for (size_t row = 0; row < rows.size(); ++row) rows[row].token = tokens[row];
  const Matrix gathered = arena.matrix(static_cast<int>(rows.size()), lm_head.cols, activations);
  arena.backend().embed(lm_head, first_token, arena.copy_of(rows), gathered);
  collectives.all_reduce(gathered);
  return gathered;
}

}  // namespace

TrainedHeads::TrainedHeads(HeadShape shape, const Matrix& lm_head, int vocab_size, DType activations,
                           Backend& backend, Collectives& collectives)
    : shape_(std::move(shape)), arena_(backend) {
  const int hidden = lm_head.cols;
  const int outputs = shape_.heads * hidden;
  weights_.heads = shape_.heads;
  for (int block = 0; block < shape_.blocks; ++block) {
    blocks_.push_back({zero_parameter(arena_, outputs, hidden), zero_parameter(arena_, 1, outputs)});
    weights_.blocks.push_back(
        {arena_.matrix(outputs, hidden, activations), blocks_[block].bias.value.row<float>(0)});
  }

  const auto share_of = [&](int tokens) {
    return split_range(tokens, kVocabUnit, collectives.size(), collectives.rank());
  };
  if (shape_.token_map.empty()) {
    weights_.draft_vocab_size = vocab_size;
    weights_.projections = {lm_head};
    return;
  }
  truncated_projection_ =
      gather_rows(lm_head, share_of(vocab_size).begin, shape_.token_map, activations, arena_, collectives);
  weights_.draft_vocab_size = truncated_projection_.rows;
  weights_.projections = {truncated_projection_.slice(share_of(truncated_projection_.rows))};
  weights_.token_map = arena_.copy_of(shape_.token_map);
}

void TrainedHeads::refresh() {
  for (size_t block = 0; block < blocks_.size(); ++block) {
    arena_.backend().convert(blocks_[block].weight.value, weights_.blocks[block].weight, nullptr);
  }
}

}  // namespace gorgon
