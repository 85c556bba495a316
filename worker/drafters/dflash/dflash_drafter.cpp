#include "worker/drafters/dflash/dflash_drafter.h"

#include <algorithm>
#include <utility>

#include "kernels/shared/ops.h"
#include "worker/drafters/dflash/dflash_weights.h"
#include "worker/drafters/draft_layers.h"
#include "worker/drafters/searching_drafter.h"

namespace gorgon {
namespace {

// The block's rows, as the layers with one sight see them.
struct BlockView {
  BlockSight sight;
  RowInfo* rows = nullptr;
};

std::vector<BlockView> distinct_views(const DFlashLayout& layout, int rows, Arena& arena) {
  std::vector<BlockView> views;
  for (const BlockSight sight : layout.sights) {
    if (std::ranges::count(views, sight, &BlockView::sight) == 0)
      views.push_back({sight, arena.array<RowInfo>(rows)});
  }
  return views;
}

class DFlashDrafter : public SearchingDrafter {
 public:
  DFlashDrafter(DFlashWeights weights, const DrafterSetup& setup)
      : SearchingDrafter({.depth = weights.layout.depth(),
                          .draft_vocab_size = weights.layout.draft_vocab_size,
                          .token_map = weights.token_map,
                          .accuracies = {0.65F, 0.1F, 0.04F, 0.02F, 0.01F}},
                         setup),
        weights_(std::move(weights)),
        block_cells_(setup.limits.slot_count * layout().block_rows),
        tapped_(setup.workspace.matrix(
            setup.limits.max_rows,
            static_cast<int>(layout().tapped_layers.size()) * layout().config.hidden_size,
            setup.model.precision().activations)),
        decoder_(layout().config, weights_.shard, tapped_.dtype, DType::F32,
                 std::max(tapped_.rows, block_cells_), setup.positions + kMaxStepTokens, setup.workspace,
                 setup.collectives),
        context_(tapped_.rows, layout().config.hidden_size, tapped_.dtype, setup.workspace),
        views_(distinct_views(layout(), block_cells_, setup.workspace)),
        segments_(setup.workspace.array<SegmentInfo>(setup.limits.slot_count)),
        sources_(setup.workspace.array<int32_t>(block_cells_)),
        block_logits_(vocab().allocate_logits(level_rows(), setup.workspace)) {
    if (layout().markov_rank > 0)
      parents_ = setup.workspace.matrix(level_rows(), layout().markov_rank, tapped_.dtype);
  }

  DrafterNeeds needs() const override {
    const size_t bytes = KvCache::page_bytes(layout().config, weights_.shard, tapped_.dtype);
    return {taps_into(tapped_, layout().tapped_layers), bytes, pages_for(block_cells_) * bytes};
  }

  std::vector<KvWords> allocate_pages(int pages, Arena& arena) override {
    cache_ = std::make_unique<KvCache>(layout().config, weights_.shard, tapped_.dtype,
                                       pages + pages_for(block_cells_), arena);
    first_block_cell_ = pages * kPageTokens;
    return {cache_->words()};
  }

  // Every layer makes a position's KV from the same features, so neither attention nor an MLP runs.
  void follow(const RowBatch& batch) override {
    const int rows = batch.row_count();
    backend().linear(columns(tapped_.first(rows), weights_.tap_columns), weights_.fc, decoder_.delta(rows));
    NormArgs norm = decoder_.norm_args(weights_.hidden_norm, context_.plain(rows));
    norm.starts_residual = true;
    decoder_.sum_and_norm(norm);
    for (int index = 0; index < layout().config.layer_count; ++index) {
      const LayerWeights& layer = weights_.layers[index];
      decoder_.store_kv(layer, context_.from(backend(), norm.out, layer.qkv), batch, cache_->layer(index));
    }
  }

 private:
  const DFlashLayout& layout() const { return weights_.layout; }

  void predict(const DraftContext& context, const SearchLevel& level, const Matrix& logits) override {
    if (level.depth == 0) run_blocks(context, level);
    const int first = level.depth * level.segment_count;
    SumAlongPath sum{.level = level,
                     .of_sequence = block_logits_.slice({first, first + level.segment_count}),
                     .out = logits};
    if (layout().markov_rank > 0) {
      const Matrix parents = parents_.first(logits.rows);
      backend().embed(weights_.markov_in, 0, level.rows, parents);
      backend().linear(parents, weights_.markov_out, logits);
      sum.of_row = logits;
    }
    backend().run({sum});
  }

  // Fills block_logits_, as deep as the search will go.
  void run_blocks(const DraftContext& context, const SearchLevel& roots) {
    const int depth = std::min(roots.width, layout().depth());
    place_blocks(context, roots, depth);
    RowBatch batch =
        RowBatch::of_trees(views_.front().rows, segments_, roots.segment_count, layout().block_rows);
    const int rows = batch.row_count();
    decoder_.embed(weights_.embedding, batch);
    for (int index = 0; index < layout().config.layer_count; ++index) {
      const LayerWeights& layer = weights_.layers[index];
      NormArgs norm = decoder_.norm_args(layer.attention_norm, decoder_.normed(layer.qkv, rows));
      norm.starts_residual = index == 0;
      decoder_.sum_and_norm(norm);
      batch.rows = std::ranges::find(views_, layout().sights[index], &BlockView::sight)->rows;
      decoder_.attention_block(layer, norm.out, batch, cache_->layer(index));
      decoder_.mlp_block(layer, rows);
    }
    NormArgs last = decoder_.norm_args(weights_.final_norm, decoder_.normed(weights_.lm_head, rows));
    last.out = last.out.first(depth * roots.segment_count);
    last.source_rows = sources_;
    decoder_.sum_and_norm(last);
    backend().linear(last.out, weights_.lm_head, block_logits_.first(last.out.rows));
  }

  void place_blocks(const DraftContext& context, const SearchLevel& roots, int depth) {
    const int first = layout().first_predicting_row();
    for (const BlockView& view : views_) {
      backend().run({PlaceBlockRows{.table = context.table,
                                    .segments = context.segments,
                                    .roots = roots,
                                    .block_rows = layout().block_rows,
                                    .mask = layout().mask,
                                    .sight = view.sight,
                                    .first_cell = first_block_cell_,
                                    .predicting = {first, first + depth},
                                    .rows = view.rows,
                                    .placed = segments_,
                                    .sources = sources_}});
    }
  }

  DFlashWeights weights_;
  int block_cells_;  // For all slots.
  Matrix tapped_;
  Decoder decoder_;
  ProductInput context_;
  std::vector<BlockView> views_;
  SegmentInfo* segments_;
  int32_t* sources_;
  Matrix block_logits_;  // [depth, sequence]
  Matrix parents_;       // Each row's own token, for the bias.
  std::unique_ptr<KvCache> cache_;
  KvCell first_block_cell_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> make_dflash_drafter(const DrafterSetup& setup) {
  return std::make_unique<DFlashDrafter>(load_dflash_weights(setup), setup);
}

}  // namespace gorgon
