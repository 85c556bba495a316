#include <algorithm>

#include "kernels/shared/ops.h"
#include "tests/kernels/cuda/fixture.h"

namespace gorgon {
namespace {

using Path = std::vector<TokenId>;

// Every sequence has the draft 50, 20. Its grammar forces 10, 11, 12, and after a free value 20, 21, 22.
struct ForcedCase {
  Path gained;
  std::vector<Path> draft;  // Likeliest first.
};

const ForcedCase kForcedCases[] = {
    {{}, {{50}, {50, 20}}},
    {{10}, {{11}, {11, 12}, {50}, {50, 20}}},
    {{10, 11, 12, 7}, {{50}, {50, 20}, {50, 20, 21}, {50, 20, 21, 22}, {20}, {20, 21}, {20, 21, 22}}},
    {{10, 11, 12, 7, 20}, {{21}, {21, 22}, {50}, {50, 20}}},
    {{10, 11, 12, 7, 20, 21, 22}, {{50}, {50, 20}}}};

std::vector<Path> paths_of(const DraftTree& draft) {
  std::vector<Path> paths(1);
  for (int node = 1; node < draft.count; ++node) {
    Path path = paths.at(draft.parent(node));
    path.push_back(draft.token(node));
    paths.push_back(path);
  }
  return {paths.begin() + 1, paths.end()};
}

std::vector<Slot> merge_forced(Backend& backend, int node_limit) {
  constexpr int kCount = std::size(kForcedCases);
  std::vector<Slot> slots(kCount);
  std::vector<PlacedSegment> segments(kCount);
  std::vector<Verdict> verdicts(kCount);
  std::vector<ForcedRun> runs;
  Path histories;
  for (int slot = 0; slot < kCount; ++slot) {
    const Path& gained = kForcedCases[slot].gained;
    histories.resize(histories.size() + kPageTokens - gained.size(), 20);
    histories.insert(histories.end(), gained.begin(), gained.end());
    slots[slot].token_count = kPageTokens;
    slots[slot].draft = {.count = 3, .tokens = {0, 50, 20}, .chances = {1, 0.6F, 0.4F}, .parents = {0, 0, 1}};
    segments[slot].slot = SlotId{slot};
    verdicts[slot].gained = static_cast<int>(gained.size());
    runs.push_back({SlotId{slot}, 3, {10, 11, 12}});
    runs.push_back({SlotId{slot}, 3, {20, 21, 22}});
  }
  Arena arena(backend);
  const SlotTable table{arena.copy_of(slots), nullptr, arena.copy_of(histories), nullptr, kPageTokens};
  backend.run({MergeForced{table, arena.copy_of(segments), arena.copy_of(verdicts), kCount,
                           arena.copy_of(runs), 2 * kCount, node_limit}});
  return read_array(backend, table.slots, kCount);
}

void expect_forced_drafts(Backend& backend) {
  for (const int node_limit : {4, kMaxTreeNodes}) {
    const std::vector<Slot> slots = merge_forced(backend, node_limit);
    for (size_t slot = 0; slot < slots.size(); ++slot) {
      std::vector<Path> expected = kForcedCases[slot].draft;
      expected.resize(std::min<size_t>(expected.size(), node_limit - 1));
      EXPECT_EQ(paths_of(slots[slot].draft), expected) << "case " << slot << ", " << node_limit << " nodes";
    }
  }
}

TEST(MergeForced, DraftsWhatIsLeftOfARunOnTheCpu) { expect_forced_drafts(*make_cpu_backend(1)); }

TEST_F(CudaTest, MergeForcedDraftsWhatIsLeftOfARun) { expect_forced_drafts(gpu()); }

}  // namespace
}  // namespace gorgon
