#include "comm/problems.h"

#include <gmock/gmock.h>

namespace gorgon {
namespace {

using testing::HasSubstr;

Resources rank_on(const std::string& node, std::vector<std::string> gpus, std::vector<int> cpus = {0, 1}) {
  return {node, std::move(cpus), 0, std::move(gpus), 16};
}

std::string problems_of(const std::vector<Resources>& ranks) {
  std::string text;
  for (const Problem& problem : placement_problems(ranks)) text += problem.text();
  return text;
}

TEST(Problems, NoneWhereAllRanksSeeAllCards) {
  EXPECT_EQ(problems_of({rank_on("a", {"x", "y"}), rank_on("a", {"x", "y"})}), "");
  EXPECT_EQ(problems_of({rank_on("a", {"x"}), rank_on("b", {"y"})}), "");
  EXPECT_EQ(problems_of({rank_on("a", {}), rank_on("a", {})}), "");
}

TEST(Problems, OneCardForEachTaskIsExplained) {
  EXPECT_THAT(problems_of({rank_on("a", {"x"}), rank_on("a", {"y"})}), HasSubstr("--gres=gpu:N"));
}

TEST(Problems, ABoundRankIsNamedUnlessCoresAreScarce) {
  EXPECT_THAT(problems_of({rank_on("a", {}), rank_on("a", {}, {3})}),
              HasSubstr("rank 1 and all its threads"));
  EXPECT_EQ(problems_of(std::vector(9, rank_on("a", {}, {3}))), "");
}

TEST(Problems, SharedCardsAreNotTakenForIsolatedOnes) {
  const std::vector ranks(2, rank_on("a", {"x"}));
  EXPECT_THAT(problems_of(ranks), HasSubstr("more ranks than GPUs"));
  EXPECT_FALSE(isolated_cards(ranks));
}

}  // namespace
}  // namespace gorgon
