#include "tools/train/recurrent/recurrent_pass.h"

#include "kernels/shared/ops.h"

namespace gorgon {

RecurrentPass::RecurrentPass(const GatedShape& shape, int rows, const DraftVocabulary& vocabulary,
                             const Model& model, Backend& backend, Collectives& collectives)
    : HeadPass({shape.depth, rows, model.config().hidden_size, model.precision().activations, vocabulary.size,
                vocabulary.token_map},
               backend, collectives),
      model_(&model),
      projection_(vocabulary.projection),
      tokens_(arena().array<RowInfo>(static_cast<size_t>(shape.depth) * rows)),
      joined_(arena().matrix(shape.depth * rows, 2 * hidden().cols + shape.width, hidden().dtype)),
      output_gradient_(arena().matrix(joined_.rows, hidden().cols, hidden().dtype)),
      wide_norm_(rows, hidden().cols, arena()),
      norm_(rows, shape.width, arena()),
      wide_(arena().matrix(rows, hidden().cols, hidden().dtype)),
      delta_(arena().matrix(rows, shape.width, hidden().dtype)),
      normed_gradient_(arena().matrix(rows, shape.width, DType::F32)),
      gated_gradient_(arena().matrix(rows, shape.channels(), DType::F32)),
      state_gradient_(arena().matrix(rows, shape.width, DType::F32)) {
  const auto stacked = [&](int cols) { return arena().matrix(joined_.rows, cols, hidden().dtype); };
  for (int index = 0; index <= shape.blocks; ++index) {
    stages_.push_back(
        {arena().matrix(joined_.rows, shape.width, DType::F32), stacked(shape.width), stacked(shape.width)});
  }
  layers_.emplace_back(joined_, stages_.front().gradient, arena());
  for (int index = 0; index < shape.blocks; ++index) {
    blocks_.push_back(
        {stacked(2 * shape.channels()), stacked(2 * shape.channels()), stacked(shape.channels())});
    layers_.emplace_back(stages_[index].normed, blocks_[index].product_gradient, arena());
    layers_.emplace_back(blocks_[index].gated, stages_[index + 1].gradient, arena());
  }
  layers_.emplace_back(stages_.back().normed, output_gradient_, arena());
}

void RecurrentPass::load(const Matrix& states, std::span<const Example> examples) {
  HeadPass::load(states, examples);
  std::vector<RowInfo> tokens(joined_.rows);
  for (int row = 0; row < std::ssize(examples); ++row) {
    const auto path = std::span(examples[row].conversation->tokens).subspan(examples[row].position + 1);
    for (int depth = 0; depth < heads() && depth < std::ssize(path); ++depth)
      tokens[rows_of(depth).begin + row].token = path[depth];
  }
  backend().upload(tokens_, tokens.data(), std::span(tokens).size_bytes());
}

void RecurrentPass::join_inputs(int depth) const {
  const int size = hidden().cols;
  const Matrix joined = joined_.slice(rows_of(depth));
  wide_norm_.start(hidden(), columns(joined, {0, size}));
  backend().embed(model_->embedding(), model_->shard().vocab.begin, tokens_ + rows_of(depth).begin, wide_);
  collectives().all_reduce(wide_);
  wide_norm_.start(wide_, columns(joined, {size, 2 * size}));
  const Matrix states =
      depth == 0 ? columns(joined, {0, delta_.cols}) : stages_.back().normed.slice(rows_of(depth - 1));
  backend().convert(states, columns(joined, {2 * size, joined.cols}), nullptr);
}

void RecurrentPass::predict(int depth, const Matrix& logits) {
  const Range own = rows_of(depth);
  const auto keep_residual = [&](const Stage& stage) {
    backend().convert(norm_.residual(), stage.residual.slice(own), nullptr);
  };
  join_inputs(depth);
  layers_.front().forward(own, delta_);
  norm_.start(delta_, stages_.front().normed.slice(own));
  keep_residual(stages_.front());
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    const Block& block = blocks_[index];
    gate_up(index).forward(own, block.product.slice(own));
    backend().run({Gate{block.product.slice(own), block.gated.slice(own)}});
    down(index).forward(own, delta_);
    norm_.add(delta_, stages_[index + 1].normed.slice(own));
    keep_residual(stages_[index + 1]);
  }
  layers_.back().forward(own, wide_);
  backend().linear(wide_, projection_, logits);
}

void RecurrentPass::keep_gradient(int depth, const Matrix& gradient) const {
  backend().convert(gradient, output_gradient_.slice(rows_of(depth)), nullptr);
}

void RecurrentPass::go_back() const {
  for (int depth = heads() - 1; depth >= 0; --depth) go_back(depth);
}

void RecurrentPass::go_back(int depth) const {
  const Range own = rows_of(depth);
  layers_.back().backward(own, normed_gradient_);
  backend().run({NormGradient{.input = stages_.back().residual.slice(own),
                              .epsilon = GatedShape::kNormEpsilon,
                              .of_output = normed_gradient_,
                              .also_of_output = depth + 1 < heads() ? state_gradient_ : Matrix{},
                              .out = stages_.back().gradient.slice(own)}});
  for (auto index = static_cast<int>(blocks_.size()) - 1; index >= 0; --index) {
    const Block& block = blocks_[index];
    down(index).backward(own, gated_gradient_);
    backend().run(
        {GateGradient{block.product.slice(own), gated_gradient_, block.product_gradient.slice(own)}});
    gate_up(index).backward(own, normed_gradient_);
    backend().run({NormGradient{.input = stages_[index].residual.slice(own),
                                .epsilon = GatedShape::kNormEpsilon,
                                .of_output = normed_gradient_,
                                .of_residual = stages_[index + 1].gradient.slice(own),
                                .out = stages_[index].gradient.slice(own)}});
  }
  if (depth > 0) layers_.front().backward(own, state_gradient_);
}

}  // namespace gorgon
