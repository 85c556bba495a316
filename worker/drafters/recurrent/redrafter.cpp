#include "worker/drafters/recurrent/redrafter.h"

#include <fmt/core.h>

#include "kernels/shared/ops.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/weight_source.h"

namespace gorgon {
namespace {

constexpr int kUsualDepth = 5;  // Its config does not say; TensorRT-LLM drafts this far.
constexpr int kMostBlocks = 64;
constexpr int kWidthUnit = 8;

// The first of the prefixes under which the checkpoint has this tensor; failing that, the first.
std::string spelling(const Checkpoint* names, std::initializer_list<std::string> prefixes,
                     const std::string& rest) {
  for (const std::string& prefix : prefixes) {
    if (names != nullptr && names->find(prefix + rest) != nullptr) return prefix;
  }
  return *prefixes.begin();
}

}  // namespace

ReDrafterWeights gather_redrafter(WeightSource& source, const JsonField& config, const Checkpoint* names,
                                  const Model& model) {
  const int hidden = model.config().hidden_size;
  const auto exit = static_cast<int>(config["exit_dim"].integer(1, 1 << 16));
  if (exit % kWidthUnit != 0) config["exit_dim"].refuse(fmt::format("must be a multiple of {}", kWidthUnit));
  const auto blocks = static_cast<int>(config["num_draft_layers"].integer(0, kMostBlocks));
  const auto weight = [&](const std::string& layer, int rows, int cols) {
    return source.matrix({MatrixKind::Linear, {{layer + ".weight", rows, {0, rows}}}, cols, {0, cols}});
  };
  const auto bias = [&](const std::string& layer, int rows) {
    return source.vector(VectorKind::Bias, {{layer + ".bias", rows, {0, rows}}});
  };

  ReDrafterWeights weights;
  if (config["rnn"].boolean_or(false)) {
    weights.rnn_w = weight("rnn_w", hidden, hidden);
    weights.rnn_u = weight("rnn_u", hidden, hidden);
    weights.rnn_bias = bias("rnn_u", hidden);
  }
  if (exit != 2 * hidden) {
    const std::string layer = spelling(names, {"input_proj", "input_projs"}, ".weight");
    weights.input_proj = weight(layer, exit, 2 * hidden);
    weights.input_bias = bias(layer, exit);
  }
  const std::string last = fmt::format(".{}.weight", blocks);
  const std::string head = spelling(names, {"lm_head", "lm_heads", "0"}, last);
  for (int block = 0; block < blocks; ++block) {
    const std::string layer = fmt::format("{}.{}.linear", head, block);
    weights.blocks.push_back({weight(layer, exit, exit), bias(layer, exit)});
  }
  weights.lm_head = source.matrix(
      {MatrixKind::Linear, {{head + last, model.config().vocab_size, model.shard().vocab}}, exit, {0, exit}});
  return weights;
}

ReDrafter::ReDrafter(const ReDrafterWeights& weights, const DrafterSetup& setup)
    : SearchingDrafter({.depth = setup.options.medusa_heads > 0 ? setup.options.medusa_heads : kUsualDepth,
                        .draft_vocab_size = setup.model.config().vocab_size,
                        .accuracies = {0.6F, 0.1F, 0.05F, 0.03F, 0.02F, 0.01F, 0.01F, 0.01F, 0.01F, 0.01F}},
                       setup),
      weights_(weights),
      model_(&setup.model),
      hidden_(setup.activations(setup.limits.slot_count, model_->config().hidden_size)),
      embedded_(summed_matrix(level_rows(), hidden_.cols, hidden_.dtype, setup.workspace, setup.collectives)),
      from_token_(setup.activations(level_rows(), hidden_.cols)),
      from_state_(setup.activations(level_rows(), hidden_.cols)),
      joined_(setup.activations(level_rows(), 2 * hidden_.cols)),
      exit_(setup.activations(level_rows(), weights.lm_head.cols)),
      product_(setup.activations(level_rows(), weights.lm_head.cols)) {}

void ReDrafter::predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) {
  if (level.depth == 0)
    backend().convert(context.hidden, hidden_.first(level.row_count()), context.last_rows);
  advance_states(level);
  Matrix input = enter_blocks(level);
  const Matrix product = product_.first(input.rows);
  for (const MedusaBlock& block : weights_.blocks) {
    backend().linear(input, block.weight, product);
    backend().run({MedusaResidual{input, product, block.bias, exit_.first(input.rows)}});
    input = exit_.first(input.rows);
  }
  backend().linear(input, weights_.lm_head, logits);
}

void ReDrafter::advance_states(const SearchLevel& level) {
  const bool has_rnn = weights_.rnn_bias != nullptr;
  const Matrix states = columns(joined_, {hidden_.cols, joined_.cols});
  if (level.depth > 0) {
    const int parents = passes().back().level.row_count();
    if (has_rnn) {
      backend().linear(states.first(parents), weights_.rnn_u, from_state_.first(parents));
    } else {
      backend().convert(states.first(parents), from_state_.first(parents), nullptr);
    }
  }
  const Matrix embedded = embedded_.first(level.row_count());
  backend().embed(model_->embedding(), model_->shard().vocab.begin, level.rows, embedded);
  collectives().all_reduce(embedded);
  if (has_rnn) backend().linear(embedded, weights_.rnn_w, from_token_.first(embedded.rows));
  backend().run({SumAlongPath{.level = level,
                              .of_row = has_rnn ? from_token_ : embedded,
                              .of_parent = level.depth > 0 ? from_state_ : Matrix{},
                              .bias = weights_.rnn_bias,
                              .applies_silu = has_rnn,
                              .out = states}});
}

Matrix ReDrafter::enter_blocks(const SearchLevel& level) {
  const Matrix joined = joined_.first(level.row_count());
  backend().run(
      {SumAlongPath{.level = level, .of_sequence = hidden_, .out = columns(joined, {0, hidden_.cols})}});
  if (weights_.input_bias == nullptr) return joined;
  const Matrix projected = exit_.first(joined.rows);
  backend().linear(joined, weights_.input_proj, projected);
  backend().run(
      {SumAlongPath{.level = level, .of_row = projected, .bias = weights_.input_bias, .out = projected}});
  return projected;
}

}  // namespace gorgon
