#include "kernels/shared/ops.h"
#include "tests/harness/dice.h"
#include "tests/kernels/cuda/fixture.h"

// The operators of drafters that search. Both sides get the very same logits, so every row and draft must
// agree.
namespace gorgon {
namespace {

constexpr int kVocab = 9000;  // Three tiles, the last one ragged.
constexpr int kTiles = ceil_div(kVocab, kVocabTile);
constexpr int kSlots = 5;
constexpr int kIdleSlot = 2;
constexpr int kPositions = 4 * kPageTokens;
constexpr int kCells = kSlots * kPositions;

class Search {
 public:
  Search(Side& side, int width) : side_(side), width_(width) {
    std::vector<Slot> slots(kSlots);
    std::vector<PlacedSegment> segments(kSlots);
    std::vector<Verdict> verdicts(kSlots);
    for (int slot = 0; slot < kSlots; ++slot) {
      slots[slot].kv_length = 1 + 12 * slot;
      slots[slot].window = {30, 4};
      segments[slot].slot = SlotId{slot};
      verdicts[slot].gained = slot == kIdleSlot ? 0 : 1;
    }
    std::vector<PageId> pages;
    for (int page = kCells / kPageTokens - 1; page >= 0; --page) pages.push_back(PageId{page});
    Arena& arena = side.arena;
    table_ = {arena.copy_of(slots), nullptr, arena.copy_of(dice_.tokens(kCells, kVocab)),
              arena.copy_of(pages), kPositions};
    segments_ = arena.copy_of(segments);
    verdicts_ = arena.copy_of(verdicts);
  }

  Values grow() {
    SearchLevel level = place_roots();
    add_children(level);
    while (level.depth + 1 < kMaxDraftDepth) {
      level = expand(level);
      add_children(level);
    }
    side_.backend.run({FillSearchedTree{table_, segments_, level, kMaxTreeNodes - 1}});
    const std::vector<Slot> slots = read_array(side_.backend, table_.slots, kSlots);
    EXPECT_EQ(slots[kIdleSlot].draft.count, 1);
    EXPECT_EQ(slots[0].draft.count, std::min(kMaxTreeNodes, level.children().end + 1));
    for (const Slot& slot : slots) {
      for (int node = 1; node < slot.draft.count; ++node) {
        note({slot.draft.token(node), slot.draft.parent(node)});
        seen_.push_back(slot.draft.chances[node]);
      }
    }
    return seen_;
  }

  // Each root stores a feature, and a child of each loads it.
  Values pass_features() {
    const Range mine{64, 640};
    const Matrix features = side_.random(kCells + kSlots, mine.size(), DType::BF16);
    const SearchLevel roots = place_roots();
    add_children(roots);
    const SearchLevel children = expand(roots);
    side_.backend.run({StoreFeatures{roots.rows, side_.random(kSlots, mine.size(), DType::BF16), features}});
    Values loaded;
    for (const SearchLevel& level : {roots, children}) {
      const Matrix out = side_.poisoned(level.row_count(), 704, DType::BF16);
      side_.backend.run({LoadFeatures{level.rows, placed_, features, mine, out}});
      loaded = joined(loaded, side_.values(out));
    }
    return loaded;
  }

  Values sum_along_paths() {
    constexpr int kWidth = 328;
    const SearchLevel roots = place_roots();
    add_children(roots);
    const SearchLevel level = expand(roots);
    const Matrix out = side_.poisoned(level.row_count(), kWidth, DType::BF16);
    const Matrix normed = side_.poisoned(out.rows, kWidth, DType::BF16);
    const auto random = [&](int rows) { return side_.random(rows, kWidth, DType::BF16); };
    side_.backend.run(
        {SumAlongPath{level, random(out.rows), random(kSlots), random(kSlots), side_.random_vector(kWidth),
                      true, out, random(4 * kVocab), normed, 1e-6F}});
    return joined(side_.values(out), side_.values(normed));
  }

 private:
  SearchLevel new_level(int depth) {
    return {.depth = depth,
            .width = width_,
            .root_width = std::min(3 * width_ - 2, SearchTree::kMaxRootWidth),
            .segment_count = kSlots,
            .verdicts = verdicts_,
            .rows = side_.arena.array<RowInfo>(static_cast<size_t>(kSlots) * width_),
            .parent_rows = side_.arena.array<int32_t>(static_cast<size_t>(kSlots) * width_),
            .searches = searches_};
  }

  void place_rows(const SearchLevel& level, const RowInfo* parents) {
    side_.backend.run({PlaceDraftRows{.table = table_,
                                      .segments = segments_,
                                      .level = level,
                                      .parents = parents,
                                      .sight = {.first_position = 1},
                                      .first_cell = kCells + level.depth * kSlots * width_,
                                      .placed = placed_}});
  }

  SearchLevel place_roots() {
    const SearchLevel level = new_level(0);
    side_.backend.run({PlantRoots{table_, segments_, level}});
    place_rows(level, nullptr);
    return level;
  }

  SearchLevel expand(const SearchLevel& level) {
    const SearchLevel next = new_level(level.depth + 1);
    side_.backend.run({ExpandNodes{level, next}});
    place_rows(next, level.rows);
    for (const int row : read_array(side_.backend, next.parent_rows, next.row_count())) note({row});
    return next;
  }

  void add_children(const SearchLevel& level) {
    const int rows = level.row_count();
    const Matrix logits = side_.random(rows, kVocab, DType::F32, 300);  // So that a few tokens stand out.
    const int children = level.children_each();
    auto* weighed = side_.arena.array<Candidate>(static_cast<size_t>(rows) * kTiles * (children + 1));
    side_.recorded([&] {
      side_.backend.run({WeighTiles{{logits, 0, kTiles, children, weighed}}});
      side_.backend.run({AddChildren{level, weighed, 1, kTiles, token_map_}});
    });
    for (const RowInfo& row : read_array(side_.backend, level.rows, rows)) {
      note({row.token, row.position, row.cell, row.segment, row.span.begin, row.span.end});
      for (int i = 0; i < row.tail_count; ++i) note({row.tail[i]});
    }
    for (const SegmentInfo& segment : read_array(side_.backend, placed_, kSlots))
      note({segment.first_row, segment.rows, segment.kv_length});
  }

  // The remainder keeps neighbouring ids further apart than the tolerance.
  void note(std::initializer_list<int> numbers) {
    for (const int number : numbers) seen_.push_back(static_cast<float>(number % 499));
  }

  Side& side_;
  int width_;
  Dice dice_{1};
  SlotTable table_;
  const PlacedSegment* segments_ = nullptr;
  const Verdict* verdicts_ = nullptr;
  SegmentInfo* placed_ = side_.arena.array<SegmentInfo>(kSlots);
  SearchTree* searches_ = side_.arena.array<SearchTree>(kSlots);
  const TokenId* token_map_ = side_.arena.copy_of(dice_.tokens(kVocab, 4 * kVocab));
  Values seen_;
};

using SearchOps = CudaTest;

TEST_F(SearchOps, GrowTreesLikeTheCpu) {
  for (const int width : {1, 3, SearchTree::kMaxWidth})
    expect_like_cpu([&](Side& side) { return Search(side, width).grow(); }, 5e-4, 1);
}

TEST_F(SearchOps, StoreAndLoadFeatures) {
  expect_like_cpu([](Side& side) { return Search(side, 3).pass_features(); }, 0, 1);
}

TEST_F(SearchOps, SumAlongPaths) {
  expect_like_cpu([](Side& side) { return Search(side, 3).sum_along_paths(); }, tolerance_of(DType::BF16),
                  328);
}

}  // namespace
}  // namespace gorgon
