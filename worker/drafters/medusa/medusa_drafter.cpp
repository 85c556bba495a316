#include "worker/drafters/medusa/medusa_drafter.h"

#include <algorithm>
#include <span>
#include <utility>

#include "core/errors.h"
#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

constexpr int kRandomHeads = 4;
constexpr int kRequestedRanks = 16;  // Published trees take at most 10 tokens from a head.

Range part_of(int index, int size) { return {index * size, (index + 1) * size}; }

MedusaWeights stored_or_random(const WorkerOptions& options, const Model& model, const Precision& precision,
                               Arena& arena) {
  const MedusaTarget target{model.config(), model.shard(), precision, model.lm_head(),
                            options.whole_medusa_blocks};
  if (!options.heads.empty()) return load_medusa_weights(options.heads, options.medusa_heads, target, arena);
  if (!options.random_weights)
    throw InputError("--drafter medusa needs --heads; `gorgon train-heads` makes some");
  return random_medusa_weights(random_medusa_shape(options, model.config()), target, arena);
}

// Beside layers that multiply FP8, a second pass over a 16-bit output matrix takes up to a twelfth of the
// step. So heads that share it get an FP8 copy, and beside 4 bits they are FP8 themselves.
MedusaWeights medusa_weights(const WorkerOptions& options, const Model& model, Arena& arena) {
  Precision precision = model.precision();
  if (!precision.multiplies_fp8(model.config())) return stored_or_random(options, model, precision, arena);
  if (precision.has_int4(model.config())) precision.quantize = Quantize::Fp8;
  MedusaWeights weights = stored_or_random(options, model, precision, arena);
  if (weights.shares_lm_head && options.copies_lm_head) {
    weights.projections = {arena.matrix(model.lm_head().rows, model.lm_head().cols, DType::FP8)};
    arena.backend().convert(model.lm_head(), weights.projections.front(), nullptr);
  }
  return weights;
}

// The stored tree was made for all heads, so it loses its deep nodes if fewer are used.
MedusaTree without_nodes_below(const MedusaTree& tree, int depth) {
  std::vector<int> top_k(depth, kMaxTreeNodes);
  top_k.push_back(0);
  return pruned(tree, top_k);
}

MedusaTree medusa_tree(const WorkerOptions& options, int heads, int drafts) {
  const std::filesystem::path stored = options.heads / "medusa_choices.json";
  MedusaTree tree;
  if (!options.medusa_choices.empty()) {
    tree = read_medusa_choices(options.medusa_choices, heads);
  } else if (!options.heads.empty() && std::filesystem::exists(stored)) {
    tree = without_nodes_below(
        read_medusa_choices(stored, options.medusa_heads == 0 ? heads : kMaxDraftDepth), heads);
  } else {
    tree = best_tree(typical_accuracies(heads), kMaxTreeNodes - 1);
  }
  if (tree.size() == 1) throw InputError("medusa_choices is empty; for plain decoding, use --drafter none");
  tree.resize(std::min<size_t>(tree.size(), drafts + 1));
  return tree;
}

}  // namespace

MedusaDrafter::MedusaDrafter(MedusaWeights weights, MedusaTree tree, const Model& model, int max_sequences,
                             Arena& arena, Collectives& collectives)
    : weights_(std::move(weights)),
      tree_(std::move(tree)),
      widest_{std::min(weights_.heads, kMaxDraftDepth), std::max(reach_of(tree_).ranks, kRequestedRanks)},
      backend_(&arena.backend()),
      collectives_(&collectives),
      vocab_(weights_.draft_vocab_size, collectives),
      nodes_(arena.copy_of(tree_)),
      hidden_(arena.matrix(max_sequences, model.config().hidden_size, model.precision().activations)),
      input_(widest_.heads * max_sequences, hidden_.cols, hidden_.dtype, arena),
      shares_{hidden_.cols, weights_.block_ranks},
      products_(arena.matrix(shares_.ranks * max_sequences, widest_.heads * shares_.each(), hidden_.dtype)),
      states_(arena.matrix(widest_.heads * max_sequences, hidden_.cols, hidden_.dtype)),
      logits_(vocab_.allocate_logits(widest_.heads * max_sequences, arena)),
      candidates_(static_cast<size_t>(logits_.rows) * vocab_.tiles() * widest_.ranks, arena, collectives) {}

std::vector<float> MedusaDrafter::node_chances() const {
  std::vector<float> chances(tree_.size());
  std::ranges::transform(tree_, chances.begin(), &TreeNode::chance);
  return chances;
}

void MedusaDrafter::propose(const DraftContext& context) {
  const auto nodes = std::span(tree_).first(std::min<size_t>(context.nodes, tree_.size()));
  TreeReach reach = reach_of(nodes);
  reach.cover(context.own_trees);
  const auto [heads, ranks] = reach;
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
                      .parts = collectives_->size(),
                      .per_part = per_part,
                      .k = ranks,
                      .token_map = weights_.token_map,
                      .nodes = nodes_,
                      .node_count = static_cast<int>(nodes.size()),
                      .most_nodes = context.nodes}});
}

Matrix MedusaDrafter::run_blocks(const Matrix& hidden, int heads) {
  const int width = shares_.each();
  const Matrix products = columns(products_.first(shares_.ranks * hidden.rows), {0, heads * width});
  const Matrix product = products.slice(part_of(collectives_->rank() % shares_.ranks, hidden.rows));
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
    if (shares_.ranks > 1)
      collectives_->all_gather(product.data, products.data, product.rows * product.row_bytes());
    backend_->run({MedusaResidual{first ? hidden : states, products, block.bias, states, shares_.ranks}});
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

MedusaShape random_medusa_shape(const WorkerOptions& options, const ModelConfig& config) {
  const int heads = options.medusa_heads > 0 ? options.medusa_heads : kRandomHeads;
  return options.random_heads.value_or(
      MedusaShape{.heads = heads,
                  .own_projections = options.own_head_projections ? heads : 0,
                  .fp8 = config.fp8_weights});
}

std::unique_ptr<Drafter> make_medusa_drafter(const DrafterSetup& setup) {
  MedusaWeights weights = medusa_weights(setup.options, setup.model, setup.weights);
  MedusaTree tree = medusa_tree(setup.options, weights.heads, setup.max_drafts());
  return std::make_unique<MedusaDrafter>(std::move(weights), std::move(tree), setup.model,
                                         setup.limits.slot_count, setup.workspace, setup.collectives);
}

}  // namespace gorgon
