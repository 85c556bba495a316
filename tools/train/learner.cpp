#include "tools/train/learner.h"

#include <cmath>

#include "kernels/shared/ops.h"

namespace gorgon {

Learner::Learner(TrainedHeads& heads, int batch_rows, float focus, Backend& backend, Collectives& collectives)
    : heads_(&heads),
      focus_(focus),
      backend_(&backend),
      collectives_(&collectives),
      arena_(backend),
      pass_(heads.weights(), batch_rows, heads.weights().blocks[0].weight.dtype, backend, collectives),
      row_weights_(arena_.matrix(heads.shape().heads + 1, batch_rows, DType::F32)),
      losses_(arena_.matrix(heads.shape().heads, batch_rows, DType::F32)),
      loss_sums_(arena_.array<float>(heads.shape().heads)),
      bias_gradient_(arena_.array<float>(heads.hidden_size())),
      feature_scales_(arena_.array<FeatureScale>(heads.hidden_size())) {
  const int hidden = heads.hidden_size();
  const DType activations = pass_.block_input(0).dtype;
  const Matrix& projection = heads.weights().projections[0];
  const int padded_vocab = round_up(projection.rows, kVocabUnit);
  projection_transposed_ = arena_.matrix(hidden, padded_vocab, projection.dtype);
  weight_transposed_ = arena_.matrix(hidden, hidden, activations);
  input_transposed_ = arena_.matrix(hidden, batch_rows, activations);
  product_gradient_transposed_ = arena_.matrix(hidden, batch_rows, activations);
  logit_gradient_ = arena_.matrix(batch_rows, padded_vocab, activations);
  state_gradient_ = arena_.matrix(batch_rows, hidden, DType::F32);
  through_weight_ = arena_.matrix(batch_rows, hidden, DType::F32);
  product_gradient_ = arena_.matrix(batch_rows, hidden, activations);
  weight_gradient_ = arena_.matrix(hidden, hidden, DType::F32);

  backend.run({Transpose{projection, projection_transposed_}});
  write_matrix(backend, std::vector<float>(batch_rows, 1.0F), row_weights_.first(1));
}

void Learner::learn(const Matrix& states, std::span<const HeadPass::Example> batch, int64_t step,
                    float rate) {
  const auto share = [step](float decay) { return 1 - std::pow(decay, static_cast<float>(step)); };
  AdamStep adam;
  adam.weight_gradient = weight_gradient_;
  adam.bias_gradient = bias_gradient_;
  adam.scales = feature_scales_;
  adam.gradient_scale = 1 / static_cast<float>(pass_.rows());
  adam.rate = rate;
  adam.mean_share = share(AdamStep::kMeanDecay);
  adam.square_share = share(AdamStep::kSquareDecay);

  pass_.load(states, batch);
  for (int head = 0; head < heads_->shape().heads; ++head) {
    backend_->run(
        {CrossEntropyGradient{pass_.forward(head), row_weights_.row<float>(head), focus_,
                              row_weights_.row<float>(head + 1), losses_.row<float>(head), logit_gradient_}});
    backend_->linear(logit_gradient_, projection_transposed_, state_gradient_);
    collectives_->all_reduce(state_gradient_);
    update_blocks(head, static_cast<int>(batch.size()), adam);
  }
  backend_->run({SumRows{losses_, loss_sums_}});
  heads_->refresh();
}

void Learner::update_blocks(int head, int examples, AdamStep adam) {
  const Range own{head * heads_->hidden_size(), (head + 1) * heads_->hidden_size()};
  adam.first_output = own.begin;
  const int last = heads_->shape().blocks - 1;
  for (int index = last; index >= 0; --index) {
    const MedusaBlock& block = heads_->weights().blocks[index];
    backend_->run({ResidualGradient{state_gradient_, index == last ? Matrix{} : through_weight_,
                                    pass_.block_product(index), block.bias + own.begin, product_gradient_}});
    if (index > 0) {
      backend_->run({Transpose{block.weight.slice(own), weight_transposed_}});
      backend_->linear(product_gradient_, weight_transposed_, through_weight_);
    }
    backend_->run({Transpose{product_gradient_, product_gradient_transposed_}});
    backend_->run({Transpose{pass_.block_input(index), input_transposed_}});
    Matrix inputs = input_transposed_;
    inputs.cols = examples;
    backend_->run({Standardize{inputs, feature_scales_}});
    backend_->linear(product_gradient_transposed_, input_transposed_, weight_gradient_);
    backend_->run({SumRows{product_gradient_transposed_, bias_gradient_}});
    adam.weight = heads_->blocks()[index].weight;
    adam.bias = heads_->blocks()[index].bias;
    backend_->run({adam});
  }
}

}  // namespace gorgon
