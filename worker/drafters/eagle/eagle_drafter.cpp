#include "worker/drafters/eagle/eagle_drafter.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

std::vector<int32_t> counting(int count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

RowBatch batch_of(const EagleLevel& level) {
  const int rows = level.row_count();
  return {.rows = level.rows,
          .segments = level.segments,
          .trees = {{0, level.segment_count}, {0, rows}, level.rows_each()},
          .chains = {{level.segment_count, level.segment_count}, {rows, rows}}};
}

}  // namespace

EagleDrafter::EagleDrafter(EagleWeights weights, const StepLimits& limits, int positions, int max_drafts,
                           DType activations, Arena& arena, Collectives& collectives)
    : weights_(std::move(weights)),
      limits_(limits),
      max_drafts_(max_drafts),
      level_rows_(limits.max_sampled_rows),
      max_rows_(std::max(limits.max_rows, level_rows_)),
      backend_(&arena.backend()),
      collectives_(&collectives),
      vocab_(weights_.draft_vocab_size, collectives),
      decoder_(weights_.config, weights_.shard, activations, max_rows_, positions + kMaxDraftDepth, arena,
               collectives),
      tapped_(arena.matrix(limits.max_rows, weights_.fc.cols, activations)),
      new_features_(arena.matrix(limits.max_rows, weights_.feature_columns.size(), activations)),
      joined_(max_rows_, 2 * weights_.config.hidden_size, activations, arena),
      logits_(vocab_.allocate_logits(level_rows_, arena)),
      weighed_(static_cast<size_t>(level_rows_) * vocab_.tiles() * (EagleSearch::kMaxWidth + 1), arena,
               collectives),
      rows_(arena.array<RowInfo>(static_cast<size_t>(kMaxDraftDepth) * level_rows_)),
      segments_(arena.array<SegmentInfo>(static_cast<size_t>(kMaxDraftDepth) * limits.slot_count)),
      searches_(arena.array<EagleSearch>(limits.slot_count)),
      parent_rows_(arena.array<int32_t>(level_rows_)),
      same_rows_(arena.copy_of(counting(max_rows_))) {}

// Only a first guess: the scheduler goes by what is really accepted.
std::vector<float> EagleDrafter::node_chances() const {
  const MedusaTree tree =
      best_tree(HeadAccuracies(kMaxDraftDepth, {0.7F, 0.1F, 0.04F, 0.02F, 0.01F}), max_drafts_);
  std::vector<float> chances(tree.size());
  std::ranges::transform(tree, chances.begin(), &TreeNode::chance);
  return chances;
}

DrafterNeeds EagleDrafter::needs() const {
  const size_t kv_bytes = KvCache::page_bytes(weights_.config, weights_.shard, tapped_.dtype);
  const size_t feature_bytes = size_t{kPageTokens} * new_features_.cols * size_of(tapped_.dtype);
  DrafterNeeds needs{{}, kv_bytes + feature_bytes, spare_pages() * kv_bytes};
  const int width = tapped_.cols / EagleWeights::kTaps;
  for (int tap = 0; tap < EagleWeights::kTaps && width > 0; ++tap)
    needs.taps.push_back(
        {weights_.tapped_layers.at(tap), columns(tapped_, {tap * width, (tap + 1) * width})});
  return needs;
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
    backend_->linear(tapped_.first(features.rows), weights_.fc, features);
    backend_->run({StoreFeatures{batch.rows, features, features_}});
  }
  load_features(batch);
  decoder_.store_kv(weights_.layer, join_embeddings(batch), batch, cache_->layer(0));
}

void EagleDrafter::propose(const DraftContext& context) {
  // The search is no wider or deeper than the trees that the next step could verify.
  const int nodes = std::min(context.nodes, level_rows_ / context.segment_count);
  const int drafts = std::clamp(nodes - 1, 1, max_drafts_);
  EagleLevel level = level_at(0, std::min(drafts, EagleSearch::kMaxWidth), context.segment_count);
  passes_.clear();
  backend_->run({PlaceEagleRoots{context.table, context.segments, context.verdicts, level}});
  load_features(batch_of(level));
  add_children(level, batch_of(level));

  for (int depth = 1; depth < std::min(drafts, kMaxDraftDepth); ++depth) {
    const EagleLevel next = level_at(depth, level.width, level.segment_count);
    backend_->run({ExpandEagleNodes{level, next, parent_rows_}});
    // The parent's output stands in for the feature that the model has not computed.
    backend_->convert(decoder_.residual(level.row_count()), decoder_.delta(next.row_count()), parent_rows_);
    add_children(next, batch_of(next));
    level = next;
  }
  backend_->run({FillEagleTree{context.table, context.segments, level, max_drafts_}});
}

EagleLevel EagleDrafter::level_at(int depth, int width, int segment_count) const {
  return {.depth = depth,
          .width = width,
          .segment_count = segment_count,
          .attention_window = limits_.attention_window,
          .sink_tokens = limits_.sink_tokens,
          .first_cell = first_spare_cell_ + depth * level_rows_,
          .rows = rows_ + ptrdiff_t{depth} * level_rows_,
          .segments = segments_ + ptrdiff_t{depth} * limits_.slot_count,
          .searches = searches_};
}

// Into the decoder's delta.
void EagleDrafter::load_features(const RowBatch& batch) {
  const Matrix whole = decoder_.delta(batch.row_count());
  backend_->run({LoadFeatures{batch.rows, batch.segments, features_, weights_.feature_columns, whole}});
  collectives_->all_reduce(whole);
}

// Starts the residual with the features in the decoder's delta, and returns the layer's input.
Matrix EagleDrafter::join_embeddings(const RowBatch& batch) {
  const Matrix joined = joined_.plain(batch.row_count());
  const int hidden = weights_.config.hidden_size;
  NormArgs norm = decoder_.norm_args(weights_.hidden_norm, columns(joined, {hidden, 2 * hidden}));
  norm.starts_residual = true;
  backend_->add_norm(norm);

  decoder_.embed(weights_.embedding, batch);
  norm.weight = weights_.layer.attention_norm;
  norm.out = columns(joined, {0, hidden});
  norm.source_rows = same_rows_;  // That spares the residual.
  decoder_.sum_and_norm(norm);
  return joined_.from(*backend_, joined, weights_.layer.qkv);
}

void EagleDrafter::add_children(const EagleLevel& level, const RowBatch& batch) {
  const int rows = level.row_count();
  decoder_.attention_block(weights_.layer, join_embeddings(batch), batch, cache_->layer(0));
  decoder_.mlp_block(weights_.layer, rows);
  const Matrix normed = decoder_.normed(weights_.lm_head, rows);
  decoder_.sum_and_norm(decoder_.norm_args(weights_.final_norm, normed));

  const int earlier_rows = std::max(level.depth - 1, 0) * rows + (level.depth > 0 ? level.segment_count : 0);
  const int first = earlier_rows + rows <= logits_.rows ? earlier_rows : 0;
  const Matrix logits = logits_.slice({first, first + rows});
  passes_.push_back({level, logits});
  backend_->linear(normed, weights_.lm_head, logits);
  backend_->run({WeighTiles{{logits, vocab_.mine.begin, vocab_.tiles(), level.width, weighed_.mine()}}});
  const size_t per_part = static_cast<size_t>(rows) * vocab_.tiles() * (level.width + 1);
  backend_->run({AddEagleChildren{.level = level,
                                  .weighed = weighed_.gather(per_part),
                                  .parts = collectives_->size(),
                                  .tiles = vocab_.tiles(),
                                  .token_map = weights_.token_map}});
}

}  // namespace gorgon
