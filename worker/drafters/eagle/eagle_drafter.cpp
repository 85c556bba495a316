#include "worker/drafters/eagle/eagle_drafter.h"

#include <algorithm>
#include <numeric>

#include "core/errors.h"
#include "kernels/shared/ops.h"
#include "worker/drafters/draft_layers.h"

namespace gorgon {
namespace {

std::vector<int32_t> counting(int count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

EagleDrafter::EagleDrafter(const EagleWeights& weights, const DrafterSetup& setup)
    : SearchingDrafter({.draft_vocab_size = weights.draft_vocab_size,
                        .token_map = weights.token_map,
                        .accuracies = {0.7F, 0.1F, 0.04F, 0.02F, 0.01F}},
                       setup),
      weights_(weights),
      max_rows_(std::max(setup.limits.max_rows, level_rows())),
      decoder_(weights.config, weights.shard, setup.model.precision().activations, DType::F32, max_rows_,
               setup.positions + kMaxDraftDepth, setup.workspace, setup.collectives),
      tapped_(setup.workspace.matrix(setup.limits.max_rows, weights.fc.cols,
                                     setup.model.precision().activations)),
      new_features_(
          setup.workspace.matrix(setup.limits.max_rows, weights.feature_columns.size(), tapped_.dtype)),
      joined_(max_rows_, 2 * weights.config.hidden_size, tapped_.dtype, setup.workspace),
      same_rows_(setup.workspace.copy_of(counting(max_rows_))) {}

DrafterNeeds EagleDrafter::needs() const {
  const size_t kv_bytes = KvCache::page_bytes(weights_.config, weights_.shard, tapped_.dtype);
  const size_t feature_bytes = size_t{kPageTokens} * new_features_.cols * size_of(tapped_.dtype);
  return {taps_into(tapped_, weights_.tapped_layers), kv_bytes + feature_bytes, spare_pages() * kv_bytes};
}

std::vector<KvWords> EagleDrafter::allocate_pages(int pages, Arena& arena) {
  cache_ =
      std::make_unique<KvCache>(weights_.config, weights_.shard, tapped_.dtype, pages + spare_pages(), arena);
  first_spare_cell_ = pages * kPageTokens;
  const int cols = new_features_.cols;
  const int cell_words = cols * size_of(tapped_.dtype) / static_cast<int>(sizeof(uint32_t));
  auto* words = arena.array<uint32_t>(static_cast<size_t>(first_spare_cell_) * cell_words);
  features_ = {words, tapped_.dtype, first_spare_cell_, cols, cols};
  return {cache_->words(), {.words = words, .layers = 1, .vectors = 1, .vector_words = cell_words}};
}

// With one layer, a row's KV depends on its input alone, so attention and the MLP need not run.
void EagleDrafter::follow(const RowBatch& batch) {
  const Matrix features = new_features_.first(batch.row_count());
  if (features.cols > 0) {
    const Matrix tapped = tapped_.first(features.rows);
    if (weights_.tap_norm != nullptr)
      backend().run(
          {NormColumns{tapped, weights_.tap_norm_width, weights_.tap_norm, weights_.config.norm_epsilon}});
    backend().linear(tapped, weights_.fc, features);
    backend().run({StoreFeatures{batch.rows, features, features_}});
  }
  load_features(batch);
  decoder_.store_kv(weights_.layer, join_embeddings(batch), batch, cache_->layer(0));
}

void EagleDrafter::predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) {
  const RowBatch batch =
      place_rows(context, level, {.first_position = 1, .window = weights_.window}, first_spare_cell_);
  const int rows = level.row_count();
  if (level.depth == 0) {
    load_features(batch);
  } else {
    load_parents(level);
  }
  decoder_.attention_block(weights_.layer, join_embeddings(batch), batch, cache_->layer(0));
  decoder_.mlp_block(weights_.layer, rows);
  const Matrix normed = decoder_.normed(weights_.lm_head, rows);
  decoder_.sum_and_norm(decoder_.norm_args(weights_.final_norm, normed));
  backend().linear(normed, weights_.lm_head, logits);
}

// Into the decoder's delta. A parent's output stands in for the feature that the model has not computed.
void EagleDrafter::load_parents(const SearchLevel& level) {
  const Matrix outputs = decoder_.delta(level.row_count());
  backend().convert(decoder_.residual(passes().back().level.row_count()), outputs, level.parent_rows);
  if (!weights_.norms_output) return;
  NormArgs norm =
      decoder_.norm_args(weights_.final_norm, columns(joined_.plain(outputs.rows), {0, outputs.cols}));
  norm.starts_residual = true;
  backend().add_norm(norm);
  backend().convert(norm.out, outputs, nullptr);
}

// Into the decoder's delta.
void EagleDrafter::load_features(const RowBatch& batch) {
  const Matrix whole = decoder_.delta(batch.row_count());
  backend().run({LoadFeatures{batch.rows, batch.segments, features_, weights_.feature_columns, whole}});
  collectives().all_reduce(whole);
}

// Starts the residual with the features in the decoder's delta, and returns the layer's input.
Matrix EagleDrafter::join_embeddings(const RowBatch& batch) {
  const Matrix joined = joined_.plain(batch.row_count());
  const int hidden = weights_.config.hidden_size;
  NormArgs norm = decoder_.norm_args(weights_.hidden_norm, columns(joined, {hidden, 2 * hidden}));
  norm.starts_residual = true;
  backend().add_norm(norm);
  if (weights_.norms_residual) backend().convert(norm.out, norm.residual, nullptr);

  decoder_.embed(weights_.embedding, batch);
  norm.weight = weights_.layer.attention_norm;
  norm.out = columns(joined, {0, hidden});
  norm.source_rows = same_rows_;  // That spares the residual.
  decoder_.sum_and_norm(norm);
  return joined_.from(backend(), joined, weights_.layer.qkv);
}

std::unique_ptr<Drafter> make_eagle_drafter(const DrafterSetup& setup) {
  const WorkerOptions& options = setup.options;
  if (options.heads.empty() && !options.random_weights) throw InputError("--drafter eagle3 needs --heads");
  const auto weights = options.random_weights ? random_eagle_weights : load_eagle_weights;
  return std::make_unique<EagleDrafter>(weights(options.heads, setup.model, setup.weights), setup);
}

}  // namespace gorgon
