#include "tools/train/trees/tree_search.h"

#include <gtest/gtest.h>

#include "tools/train/trees/tree_sizes.h"

namespace gorgon {
namespace {

constexpr uint8_t kMissed = GuessRecord::kMissed;
constexpr uint8_t kPastEnd = GuessRecord::kPastEnd;

TEST(TreeSearch, AccuracyCountsMissesButNotPlacesPastTheEnd) {
  const auto accuracies = measure_accuracies({2, {{{0, 3}, {kMissed, 3}, {0, kMissed}, {1, kPastEnd}}}});
  EXPECT_FLOAT_EQ(accuracies[0][0], 0.5F);
  EXPECT_FLOAT_EQ(accuracies[0][1], 0.25F);
  EXPECT_FLOAT_EQ(accuracies[1][3], 2.0F / 3);
}

TEST(TreeSearch, AStepSkipsThePositionsThatItAccepts) {
  // With no other reply to tune on, the tree is the usual one: [0], then [0, 0].
  const GuessRecord record{2, {{{0, 0}, {0, 0}, {0, 0}, {5, 0}, {0, 0}, {5, kPastEnd}}}};
  EXPECT_EQ(unseen_tokens_per_step(record, 2, {1, 2, 3}), (std::vector{1.0, 6.0 / 3, 6.0 / 3}));
  const GuessRecord longer{2, {std::vector<GuessRecord::Ranks>(12, {0, 0})}};
  EXPECT_EQ(unseen_tokens_per_step(longer, 63, {2, 64}), (std::vector{2.0, 3.0}));
}

TEST(TreeSearch, NoReplyIsScoredByATreeThatItChose) {
  // Each reply's right token has a rank of its own, so a tuned tree fits its replies and no other.
  GuessRecord record{1, {}};
  for (uint8_t rank = 20; rank < 25; ++rank) record.replies.emplace_back(100, GuessRecord::Ranks{rank});
  EXPECT_EQ(unseen_tokens_per_step(record, 5, {6}).front(), 1);
  record.replies.push_back(record.replies[1]);
  EXPECT_GT(unseen_tokens_per_step(record, 5, {6}).front(), 1.1);
}

TEST(TreeSearch, ATreePaysOnlyIfItsTokensOutweighItsTime) {
  const GuessRecord two_a_step{1, {std::vector<GuessRecord::Ranks>(12, {0})}};
  EXPECT_TRUE(any_tree_pays(weigh_sizes({{1, 1.0}, {2, 1.9}, {8, 3.0}}, two_a_step)));
  EXPECT_FALSE(any_tree_pays(weigh_sizes({{1, 1.0}, {2, 2.1}, {8, 3.0}}, two_a_step)));
}

TEST(TreeSearch, FindsPathsThatIndependentHeadsWouldNotSuggest) {
  // Head 1's second guess is its better one overall, but never when head 0 is right.
  GuessRecord record{2, {}};
  record.replies.insert(record.replies.end(), 300, {{0, 0}});
  record.replies.insert(record.replies.end(), 700, {{kMissed, 1}});
  EXPECT_EQ(to_medusa_choices(best_tree(measure_accuracies(record), 2)), "[[0],[0,1]]");
  EXPECT_EQ(to_medusa_choices(tune_tree(record, 2)), "[[0],[0,0]]");
}

TEST(TreeSearch, FillsTheWholeTreeBestFirstFromOneHead) {
  const MedusaTree tree = tune_tree({1, {{{7}, {7}, {2}}}}, kMaxTreeNodes - 1);
  ASSERT_EQ(tree.size(), kMaxTreeNodes);
  EXPECT_EQ(tree[1].rank, 7);
  EXPECT_EQ(tree[2].rank, 2);
}

}  // namespace
}  // namespace gorgon
