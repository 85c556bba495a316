#include "tools/train/recurrent/recurrent_learner.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gorgon {
namespace {

float size_of_hidden_states(const Model& model, Backend& backend) {
  const std::vector<float> weights = read_array(backend, model.final_norm(), model.config().hidden_size);
  return std::sqrt(std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.0F) /
                   static_cast<float>(weights.size()));
}

}  // namespace

RecurrentLearner::RecurrentLearner(const GatedShape& shape, int batch_rows, uint64_t seed,
                                   const DraftVocabulary& vocabulary, const Model& model, Backend& backend,
                                   Collectives& collectives)
    : shape_(shape),
      vocabulary_(&vocabulary),
      arena_(backend),
      pass_(shape, batch_rows, vocabulary, model, backend, collectives),
      output_pace_(size_of_hidden_states(model, backend)) {
  const Matrix& hidden = pass_.hidden();
  room_ = {
      arena_.matrix(2 * hidden.cols + shape.width, shape.depth * batch_rows, hidden.dtype),
      arena_.matrix(std::max(hidden.cols, 2 * shape.channels()), shape.depth * batch_rows, hidden.dtype)};
  const std::vector<TrainedLinear>& layers = pass_.layers();
  for (size_t index = 0; index + 1 < layers.size(); ++index)
    layers[index].randomize(seed * layers.size() + index);
  refresh();
}

void RecurrentLearner::take_gradient(int head, const Matrix& gradient, const AdamRule& /*rule*/) {
  pass_.keep_gradient(head, gradient);
}

void RecurrentLearner::finish_step(const AdamRule& rule) {
  pass_.go_back();
  for (const TrainedLinear& layer : pass_.layers()) {
    AdamRule paced = rule;
    if (&layer == &pass_.layers().back()) paced.rate *= output_pace_;
    layer.update(paced, room_);
  }
}

std::vector<Learner::NamedParameter> RecurrentLearner::parameters() const {
  std::vector<NamedParameter> named;
  for (const TrainedLinear& layer : pass_.layers())
    named.push_back({fmt::format("layers.{}", named.size()), layer.parameter()});
  return named;
}

void RecurrentLearner::refresh() {
  for (const TrainedLinear& layer : pass_.layers()) layer.refresh();
}

std::vector<HostTensor> RecurrentLearner::tensors(DType dtype) const {
  Backend& backend = arena_.backend();
  std::vector<HostTensor> tensors;
  const auto add = [&](std::string name, const Matrix& matrix) {
    tensors.push_back(read_tensor(std::move(name), matrix, dtype, backend));
  };
  const int hidden = pass_.hidden().cols;
  const Matrix& input = pass_.layers().front().parameter().value;
  add(GatedWeights::kHiddenProj, columns(input, {0, hidden}));
  add(GatedWeights::kTokenProj, columns(input, {hidden, 2 * hidden}));
  add(GatedWeights::kStateProj, columns(input, {2 * hidden, input.cols}));
  for (int block = 0; block < shape_.blocks; ++block) {
    const Matrix& gate_up = pass_.gate_up(block).parameter().value;
    add(GatedWeights::block_tensor(block, "gate_proj"), gate_up.first(shape_.channels()));
    add(GatedWeights::block_tensor(block, "up_proj"), gate_up.slice({shape_.channels(), gate_up.rows}));
    add(GatedWeights::block_tensor(block, "down_proj"), pass_.down(block).parameter().value);
  }

  const TrainedLinear& output = pass_.layers().back();
  if (!vocabulary_->is_truncated()) {
    add(GatedWeights::kOutputProj, output.parameter().value);
    return tensors;
  }
  Arena scratch(backend);
  const Matrix lm_head = scratch.matrix(vocabulary_->size, shape_.width, DType::F32);
  backend.linear(vocabulary_->whole_projection, output.transposed(), lm_head);
  add(GatedWeights::kLmHead, lm_head);
  tensors.push_back(integer_tensor(GatedWeights::kTokenMap, vocabulary_->real_ids));
  return tensors;
}

void RecurrentLearner::describe(Report& config) const {
  config.add("model_type", std::string(GatedShape::kModelType))
      .add("format_version", GatedShape::kFormatVersion);
  config.add("width", shape_.width).add("blocks", shape_.blocks).add("depth", shape_.depth);
  if (vocabulary_->is_truncated()) config.add("truncated_vocab_size", vocabulary_->size);
}

}  // namespace gorgon
