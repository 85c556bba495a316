#include "worker/drafters/searching_drafter.h"

#include <algorithm>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {

SearchingDrafter::SearchingDrafter(Reach reach, const DrafterSetup& setup)
    : reach_(std::move(reach)),
      max_drafts_(setup.max_drafts()),
      backend_(&setup.workspace.backend()),
      collectives_(&setup.collectives),
      vocab_(reach_.draft_vocab_size, setup.collectives),
      logits_(vocab_.allocate_logits(setup.limits.max_sampled_rows, setup.workspace)),
      weighed_(static_cast<size_t>(level_rows()) * vocab_.tiles() * (SearchTree::kMaxWidth + 1),
               setup.workspace, setup.collectives),
      rows_(setup.workspace.array<RowInfo>(static_cast<size_t>(reach_.depth) * level_rows())),
      parent_rows_(setup.workspace.array<int32_t>(static_cast<size_t>(reach_.depth) * level_rows())),
      searches_(setup.workspace.array<SearchTree>(setup.limits.slot_count)),
      slot_count_(setup.limits.slot_count),
      segments_(setup.workspace.array<SegmentInfo>(static_cast<size_t>(reach_.depth) * slot_count_)) {}

// Only a first guess: the scheduler goes by what is really accepted.
std::vector<float> SearchingDrafter::node_chances() const {
  const MedusaTree tree = best_tree(HeadAccuracies(reach_.depth, reach_.accuracies), max_drafts_);
  std::vector<float> chances(tree.size());
  std::ranges::transform(tree, chances.begin(), &TreeNode::chance);
  return chances;
}

void SearchingDrafter::propose(const DraftContext& context) {
  // The search is no wider or deeper than the trees that the next step could verify.
  const int nodes = std::min(context.nodes, level_rows() / context.segment_count);
  const int drafts = std::clamp(nodes - 1, 1, max_drafts_);
  SearchLevel level{.width = std::min(drafts, SearchTree::kMaxWidth),
                    .root_width = std::min(drafts, SearchTree::kMaxRootWidth),
                    .segment_count = context.segment_count,
                    .verdicts = context.verdicts,
                    .rows = rows_,
                    .parent_rows = parent_rows_,
                    .searches = searches_};
  passes_.clear();
  backend_->run({PlantRoots{context.table, context.segments, level}});
  add_children(context, level);

  while (level.depth + 1 < std::min(drafts, reach_.depth)) {
    SearchLevel next = level;
    ++next.depth;
    next.rows += level_rows();
    next.parent_rows += level_rows();
    backend_->run({ExpandNodes{level, next}});
    add_children(context, next);
    level = next;
  }
  backend_->run({FillSearchedTree{context.table, context.segments, level, max_drafts_}});
}

RowBatch SearchingDrafter::place_rows(const DraftContext& context, const SearchLevel& level, DraftSight sight,
                                      KvCell first_cell) {
  SegmentInfo* segments = segments_ + ptrdiff_t{level.depth} * slot_count_;
  backend_->run({PlaceDraftRows{.table = context.table,
                                .segments = context.segments,
                                .level = level,
                                .parents = level.depth > 0 ? passes_.back().level.rows : nullptr,
                                .sight = sight,
                                .first_cell = first_cell + level.depth * level_rows(),
                                .placed = segments}});
  return RowBatch::of_trees(level.rows, segments, level.segment_count, level.rows_each());
}

void SearchingDrafter::add_children(const DraftContext& context, const SearchLevel& level) {
  const int rows = level.row_count();
  const int earlier_rows = std::max(level.depth - 1, 0) * rows + (level.depth > 0 ? level.segment_count : 0);
  const int first = earlier_rows + rows <= logits_.rows ? earlier_rows : 0;
  const Matrix logits = logits_.slice({first, first + rows});
  predict(context, level, logits);
  passes_.push_back({level, logits});

  const int children = level.children_each();
  backend_->run({WeighTiles{{logits, vocab_.mine.begin, vocab_.tiles(), children, weighed_.mine()}}});
  const size_t per_part = static_cast<size_t>(rows) * vocab_.tiles() * (children + 1);
  backend_->run({AddChildren{.level = level,
                             .weighed = weighed_.gather(per_part),
                             .parts = collectives_->size(),
                             .tiles = vocab_.tiles(),
                             .token_map = reach_.token_map}});
}

}  // namespace gorgon
