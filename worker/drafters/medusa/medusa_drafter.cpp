#include "worker/drafters/medusa/medusa_drafter.h"

#include <algorithm>
#include <span>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

Range part_of(int index, int size) { return {index * size, (index + 1) * size}; }

int heads_for(std::span<const TreeNode> nodes) { return std::ranges::max(nodes, {}, &TreeNode::depth).depth; }

int ranks_for(std::span<const TreeNode> nodes) {
  return std::ranges::max(nodes, {}, &TreeNode::rank).rank + 1;
}

}  // namespace

MedusaDrafter::MedusaDrafter(MedusaWeights weights, MedusaTree tree, const Model& model, int max_sequences,
                             Arena& arena, Collectives& collectives)
    : weights_(std::move(weights)),
      tree_(std::move(tree)),
      backend_(&arena.backend()),
      parts_(collectives.size()),
      vocab_(weights_.draft_vocab_size, collectives),
      nodes_(arena.copy_of(tree_)),
      hidden_(arena.matrix(max_sequences, model.config().hidden_size, model.precision().activations)),
      input_(heads_for(tree_) * max_sequences, hidden_.cols, hidden_.dtype, arena),
      product_(arena.matrix(max_sequences, heads_for(tree_) * hidden_.cols, hidden_.dtype)),
      states_(arena.matrix(heads_for(tree_) * max_sequences, hidden_.cols, hidden_.dtype)),
      logits_(vocab_.allocate_logits(heads_for(tree_) * max_sequences, arena)),
      candidates_(static_cast<size_t>(logits_.rows) * vocab_.tiles() * ranks_for(tree_), arena, collectives) {
}

std::vector<float> MedusaDrafter::node_chances() const {
  std::vector<float> chances(tree_.size());
  std::ranges::transform(tree_, chances.begin(), &TreeNode::chance);
  return chances;
}

void MedusaDrafter::propose(const DraftContext& context) {
  const auto nodes = std::span(tree_).first(std::min<size_t>(context.nodes, tree_.size()));
  const int heads = heads_for(nodes);
  const int ranks = ranks_for(nodes);
  const Matrix hidden = hidden_.first(context.segment_count);
  backend_->convert(context.hidden, hidden, context.last_rows);
  latest_logits_ = project(run_blocks(hidden, heads), heads);

  const int per_part = vocab_.tiles() * ranks;
  backend_->run({TopOfTiles{.logits = latest_logits_,
                            .first_token = vocab_.mine.begin,
                            .tiles = vocab_.tiles(),
                            .k = ranks,
                            .candidates = candidates_.mine()}});
  backend_->run(
      {FillMedusaTree{.table = context.table,
                      .segments = context.segments,
                      .verdicts = context.verdicts,
                      .segment_count = context.segment_count,
                      .heads = heads,
                      .candidates = candidates_.gather(static_cast<size_t>(latest_logits_.rows) * per_part),
                      .parts = parts_,
                      .per_part = per_part,
                      .k = ranks,
                      .token_map = weights_.token_map,
                      .nodes = nodes_,
                      .node_count = static_cast<int>(nodes.size())}});
}

Matrix MedusaDrafter::run_blocks(const Matrix& hidden, int heads) {
  const int width = hidden.cols;
  const Matrix product = columns(product_.first(hidden.rows), {0, heads * width});
  const Matrix states = states_.first(heads * hidden.rows);
  for (const MedusaBlock& block : weights_.blocks) {
    // All heads start from the same hidden state, so their first blocks are a single product.
    const bool first = &block == &weights_.blocks.front();
    const Matrix input = input_.from(*backend_, first ? hidden : states, block.weight);
    if (first) {
      backend_->linear(input, block.weight.first(heads * width), product);
    } else {
      for (int head = 0; head < heads; ++head) {
        backend_->linear(input.slice(part_of(head, hidden.rows)), block.weight.slice(part_of(head, width)),
                         columns(product, part_of(head, width)));
      }
    }
    backend_->run({MedusaResidual{first ? hidden : states, product, block.bias, states}});
  }
  return states;
}

Matrix MedusaDrafter::project(const Matrix& states, int heads) {
  const Matrix logits = logits_.first(states.rows);
  const int products = weights_.projections.size() == 1 ? 1 : heads;
  for (int index = 0; index < products; ++index) {
    const Matrix& projection = weights_.projections[index];
    const Range rows = part_of(index, states.rows / products);
    backend_->linear(input_.from(*backend_, states.slice(rows), projection), projection, logits.slice(rows));
  }
  return logits;
}

}  // namespace gorgon
