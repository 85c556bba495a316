#include "tools/train/medusa/medusa_learner.h"

#include <fmt/core.h>

#include "kernels/shared/ops.h"
#include "worker/drafters/medusa/medusa_layout.h"

namespace gorgon {

MedusaLearner::MedusaLearner(int heads, int blocks, int batch_rows, const DraftVocabulary& vocabulary,
                             DType activations, Backend& backend, Collectives& collectives)
    : vocabulary_(&vocabulary),
      hidden_size_(vocabulary.projection.cols),
      backend_(&backend),
      arena_(backend),
      weights_(allocate_heads(heads, blocks, activations)),
      pass_(weights_, batch_rows, activations, backend, collectives),
      bias_gradient_(arena_.array<float>(hidden_size_)),
      feature_scales_(arena_.array<FeatureScale>(hidden_size_)),
      weight_transposed_(arena_.matrix(hidden_size_, hidden_size_, activations)),
      input_transposed_(arena_.matrix(hidden_size_, batch_rows, activations)),
      product_gradient_transposed_(arena_.matrix(hidden_size_, batch_rows, activations)),
      through_weight_(arena_.matrix(batch_rows, hidden_size_, DType::F32)),
      product_gradient_(arena_.matrix(batch_rows, hidden_size_, activations)),
      weight_gradient_(arena_.matrix(hidden_size_, hidden_size_, DType::F32)) {}

MedusaWeights MedusaLearner::allocate_heads(int heads, int blocks, DType activations) {
  const int outputs = heads * hidden_size_;
  MedusaWeights weights{heads, {}, {vocabulary_->projection}, vocabulary_->size, vocabulary_->token_map};
  for (int index = 0; index < blocks; ++index) {
    blocks_.push_back({zero_parameter(outputs, hidden_size_, arena_), zero_parameter(1, outputs, arena_)});
    weights.blocks.push_back(
        {arena_.matrix(outputs, hidden_size_, activations), blocks_[index].bias.value.row<float>(0)});
  }
  return weights;
}

void MedusaLearner::take_gradient(int head, const Matrix& gradient, const AdamRule& rule) {
  const Range own = outputs_of(head);
  const int last = static_cast<int>(blocks_.size()) - 1;
  for (int index = last; index >= 0; --index) {
    const MedusaBlock& block = weights_.blocks[index];
    backend_->run({ResidualGradient{gradient, index == last ? Matrix{} : through_weight_,
                                    pass_.block_product(index), block.bias + own.begin, product_gradient_}});
    if (index > 0) {
      backend_->run({Transpose{block.weight.slice(own), weight_transposed_}});
      backend_->linear(product_gradient_, weight_transposed_, through_weight_);
    }
    backend_->run({Transpose{product_gradient_, product_gradient_transposed_}});
    backend_->run({Transpose{pass_.block_input(index), input_transposed_}});
    backend_->run({Standardize{columns(input_transposed_, {0, pass_.example_count()}), feature_scales_}});
    backend_->linear(product_gradient_transposed_, input_transposed_, weight_gradient_);
    backend_->run({SumRows{product_gradient_transposed_, bias_gradient_}});
    backend_->run({StandardizedAdamStep{rule, blocks_[index].weight, blocks_[index].bias, own.begin,
                                        weight_gradient_, bias_gradient_, feature_scales_}});
  }
}

std::vector<Learner::NamedParameter> MedusaLearner::parameters() const {
  std::vector<NamedParameter> named;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    named.push_back({fmt::format("blocks.{}.weight", index), blocks_[index].weight});
    named.push_back({fmt::format("blocks.{}.bias", index), blocks_[index].bias});
  }
  return named;
}

void MedusaLearner::refresh() {
  for (size_t index = 0; index < blocks_.size(); ++index)
    backend_->convert(blocks_[index].weight.value, weights_.blocks[index].weight, nullptr);
}

std::vector<HostTensor> MedusaLearner::tensors(DType dtype) const {
  MedusaLayout layout;
  layout.vllm_names = vocabulary_->is_truncated();
  std::vector<HostTensor> tensors;
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    const Block& block = blocks_[index];
    for (int head = 0; head < weights_.heads; ++head) {
      const Range own = outputs_of(head);
      tensors.push_back(read_tensor(layout.block_tensor(head, index, "weight"), block.weight.value.slice(own),
                                    dtype, *backend_));
      tensors.push_back({layout.block_tensor(head, index, "bias"),
                         {hidden_size_},
                         read_array(*backend_, block.bias.value.row<float>(0) + own.begin, hidden_size_),
                         dtype});
    }
  }
  if (layout.vllm_names) {
    tensors.push_back(read_tensor("lm_heads.0.weight", vocabulary_->whole_projection, dtype, *backend_));
    tensors.push_back(integer_tensor("token_map", vocabulary_->real_ids));
  }
  return tensors;
}

void MedusaLearner::describe(Report& config) const {
  if (!vocabulary_->is_truncated()) {
    config.add("medusa_num_heads", weights_.heads)
        .add("medusa_num_layers", blocks_.size())
        .add("version", "2");
    return;
  }
  config.add("model_type", "medusa")
      .add("num_heads", weights_.heads)
      .add("num_hidden_layers", blocks_.size());
  config.add("truncated_vocab_size", vocabulary_->size)
      .add("original_lm_head", true)
      .add("medusa_fc_bias", true);
}

}  // namespace gorgon
