#include "worker/drafters/medusa_drafter.h"

#include <algorithm>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

Range part_of(int index, int size) { return {index * size, (index + 1) * size}; }

}  // namespace

MedusaDrafter::MedusaDrafter(MedusaWeights weights, MedusaTree tree, const Model& model, int max_sequences,
                             Arena& arena, Collectives& collectives)
    : weights_(std::move(weights)),
      tree_(std::move(tree)),
      heads_(std::ranges::max(tree_, {}, &TreeNode::depth).depth),
      ranks_per_head_(std::ranges::max(tree_, {}, &TreeNode::rank).rank + 1),
      backend_(&arena.backend()),
      parts_(collectives.size()),
      vocab_(weights_.draft_vocab_size, collectives),
      nodes_(arena.copy_of(tree_)),
      hidden_(arena.matrix(max_sequences, model.config().hidden_size, model.precision().activations)),
      input_(heads_ * max_sequences, hidden_.cols, hidden_.dtype, arena),
      product_(arena.matrix(max_sequences, heads_ * hidden_.cols, hidden_.dtype)),
      states_(arena.matrix(heads_ * max_sequences, hidden_.cols, hidden_.dtype)),
      logits_(vocab_.allocate_logits(heads_ * max_sequences, arena)),
      candidates_(static_cast<size_t>(logits_.rows) * vocab_.tiles() * ranks_per_head_, arena, collectives) {}

std::vector<float> MedusaDrafter::node_chances() const {
  std::vector<float> chances(tree_.size());
  std::ranges::transform(tree_, chances.begin(), &TreeNode::chance);
  return chances;
}

void MedusaDrafter::propose(const DraftContext& context) {
  const Matrix hidden = hidden_.first(context.segment_count);
  backend_->convert(context.hidden, hidden, context.last_rows);
  latest_logits_ = project(run_blocks(hidden));

  const int per_part = vocab_.tiles() * ranks_per_head_;
  backend_->run({TopOfTiles{.logits = latest_logits_,
                            .first_token = vocab_.mine.begin,
                            .tiles = vocab_.tiles(),
                            .k = ranks_per_head_,
                            .candidates = candidates_.mine()}});
  backend_->run(
      {FillMedusaTree{.table = context.table,
                      .segments = context.segments,
                      .verdicts = context.verdicts,
                      .segment_count = context.segment_count,
                      .heads = heads_,
                      .candidates = candidates_.gather(static_cast<size_t>(latest_logits_.rows) * per_part),
                      .parts = parts_,
                      .per_part = per_part,
                      .k = ranks_per_head_,
                      .token_map = weights_.token_map,
                      .nodes = nodes_,
                      .node_count = static_cast<int>(tree_.size())}});
}

Matrix MedusaDrafter::run_blocks(const Matrix& hidden) {
  const int width = hidden.cols;
  const Matrix product = product_.first(hidden.rows);
  const Matrix states = states_.first(heads_ * hidden.rows);
  for (const MedusaBlock& block : weights_.blocks) {
    // All heads start from the same hidden state, so their first blocks are a single product.
    const bool first = &block == &weights_.blocks.front();
    const Matrix input = input_.from(*backend_, first ? hidden : states, block.weight);
    if (first) {
      backend_->linear(input, block.weight.first(heads_ * width), product);
    } else {
      for (int head = 0; head < heads_; ++head) {
        backend_->linear(input.slice(part_of(head, hidden.rows)), block.weight.slice(part_of(head, width)),
                         columns(product, part_of(head, width)));
      }
    }
    backend_->run({MedusaResidual{first ? hidden : states, product, block.bias, states}});
  }
  return states;
}

Matrix MedusaDrafter::project(const Matrix& states) {
  const Matrix logits = logits_.first(states.rows);
  const int products = weights_.projections.size() == 1 ? 1 : heads_;
  for (int index = 0; index < products; ++index) {
    const Matrix& projection = weights_.projections[index];
    const Range rows = part_of(index, states.rows / products);
    backend_->linear(input_.from(*backend_, states.slice(rows), projection), projection, logits.slice(rows));
  }
  return logits;
}

}  // namespace gorgon
