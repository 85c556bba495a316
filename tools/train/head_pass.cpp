#include "tools/train/head_pass.h"

#include <algorithm>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

std::vector<TokenId> invert_token_map(Backend& backend, const MedusaWeights& weights) {
  if (weights.token_map == nullptr) return {};
  const auto real_ids = read_array(backend, weights.token_map, weights.draft_vocab_size);
  std::vector<TokenId> draft_ids(std::ranges::max(real_ids) + 1, kNoToken);
  for (TokenId id = 0; id < weights.draft_vocab_size; ++id) draft_ids[real_ids[id]] = id;
  return draft_ids;
}

}  // namespace

HeadPass::HeadPass(const MedusaWeights& weights, int rows, DType activations, Backend& backend,
                   Collectives& collectives)
    : weights_(&weights),
      backend_(&backend),
      collectives_(&collectives),
      arena_(backend),
      draft_ids_(invert_token_map(backend, weights)),
      vocab_(split_range(weights.draft_vocab_size, kVocabUnit, collectives.size(), collectives.rank())),
      quantized_(arena_.matrix(rows, weights.projections[0].cols, DType::FP8)),
      logits_(arena_.matrix(rows, vocab_.size(), DType::F32)),
      ranks_(arena_.matrix(weights.heads, rows, DType::F32)),
      own_summaries_(arena_.array<LogitSummary>(rows)),
      summaries_(arena_.array<LogitSummary>(static_cast<size_t>(collectives.size()) * rows)),
      state_rows_(arena_.array<int32_t>(rows)),
      targets_(arena_.array<TokenId>(static_cast<size_t>(weights.heads) * rows)) {
  const auto activation = [&] { return arena_.matrix(rows, quantized_.cols, activations); };
  std::generate_n(back_inserter(states_), weights.blocks.size() + 1, activation);
  std::generate_n(back_inserter(products_), weights.blocks.size(), activation);
}

void HeadPass::load(const Matrix& states, std::span<const Example> examples) {
  const auto draft_id = [this](TokenId token) {
    return draft_ids_.empty() ? token : token < std::ssize(draft_ids_) ? draft_ids_[token] : kNoToken;
  };
  std::vector<int32_t> state_rows(rows());
  host_targets_.assign(state_rows.size() * weights_->heads, kNoToken);
  for (size_t row = 0; row < examples.size(); ++row) {
    const Example& example = examples[row];
    state_rows[row] = example.state_row;
    // The model itself predicts the next token; head 0 predicts the one after.
    const auto ahead = std::span(example.conversation->tokens).subspan(example.position + 2);
    for (int head = 0; head < weights_->heads && head < std::ssize(ahead); ++head) {
      host_targets_[head * state_rows.size() + row] = draft_id(ahead[head]);
    }
  }
  backend_->upload(state_rows_, state_rows.data(), std::span(state_rows).size_bytes());
  backend_->upload(targets_, host_targets_.data(), std::span(host_targets_).size_bytes());
  backend_->convert(states, states_[0], state_rows_);
}

ScoredLogits HeadPass::forward(int head) {
  const int hidden = quantized_.cols;
  const Range own{head * hidden, (head + 1) * hidden};
  for (size_t index = 0; index < products_.size(); ++index) {
    const MedusaBlock& block = weights_->blocks[index];
    multiply(states_[index], block.weight.slice(own), products_[index]);
    backend_->run(
        {MedusaResidual{states_[index], products_[index], block.bias + own.begin, states_[index + 1]}});
  }
  const auto& projections = weights_->projections;
  multiply(states_.back(), projections[projections.size() == 1 ? 0 : head], logits_);

  const int shards = collectives_->size();
  const ScoredLogits scored{logits_, vocab_.begin, targets_ + int64_t{head} * rows(),
                            shards == 1 ? own_summaries_ : summaries_, shards};
  backend_->run({SummarizeLogits{scored, own_summaries_}});
  if (shards > 1) collectives_->all_gather(own_summaries_, summaries_, rows() * sizeof(LogitSummary));
  return scored;
}

std::vector<float> HeadPass::rank_targets() {
  for (int head = 0; head < heads(); ++head) {
    backend_->run({CountBetterTokens{forward(head), ranks_.row<float>(head)}});
  }
  collectives_->all_reduce(ranks_);
  std::vector<float> ranks = read_matrix(*backend_, ranks_);
  collectives_->check();
  return ranks;
}

int HeadPass::target_count() const {
  return static_cast<int>(std::ssize(host_targets_) - std::ranges::count(host_targets_, kNoToken));
}

void HeadPass::multiply(const Matrix& in, const Matrix& weight, const Matrix& out) {
  const bool quantize = weight.dtype == DType::FP8;
  if (quantize) backend_->convert(in, quantized_, nullptr);
  backend_->linear(quantize ? quantized_ : in, weight, out);
}

}  // namespace gorgon
