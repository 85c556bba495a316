#include "comm/placement.h"

#include <gmock/gmock.h>

namespace gorgon {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

std::vector<GpuShare> gpu_shares(const std::vector<std::vector<std::string>>& visible) {
  std::vector<Resources> ranks;
  for (const auto& gpus : visible) ranks.push_back({"node", {0}, 0, gpus});
  std::vector<GpuShare> shares;
  for (size_t rank = 0; rank < ranks.size(); ++rank)
    shares.push_back(gpu_share(ranks, static_cast<int>(rank)));
  return shares;
}

TEST(GpuShare, GoesByNodeLocalRankWhenAllAreVisible) {
  EXPECT_THAT(gpu_shares({{"a", "b"}, {"c", "d"}, {"a", "b"}, {"c", "d"}}),
              ElementsAre(FieldsAre(0, 1, false), FieldsAre(0, 1, false), FieldsAre(1, 1, false),
                          FieldsAre(1, 1, false)));
}

TEST(GpuShare, TakesTheOneThatATaskSees) {
  EXPECT_THAT(gpu_shares({{"a"}, {"b"}}), ElementsAre(FieldsAre(0, 1, false), FieldsAre(0, 1, false)));
}

TEST(GpuShare, TellsEveryRankIfAnyShare) {
  EXPECT_THAT(gpu_shares({{"a", "b"}, {"a", "b"}, {"a", "b"}}),
              ElementsAre(FieldsAre(0, 2, true), FieldsAre(1, 1, true), FieldsAre(0, 2, true)));
}

TEST(CpuShare, DividesCoresAmongTheRanksThatMayUseThem) {
  const Resources unbound{"one", {0, 1, 2, 3, 4, 5}, 0, {}};
  const Resources bound{"two", {0, 1}, 0, {}};
  const Resources neighbour{"two", {2, 3, 4}, 0, {}};
  const std::vector ranks{unbound, bound, unbound, neighbour, unbound};
  EXPECT_THAT(cpu_share(ranks, 0), FieldsAre(2, 3, false));
  EXPECT_THAT(cpu_share(ranks, 1), FieldsAre(2, 2, false));
  EXPECT_THAT(cpu_share(ranks, 3), FieldsAre(3, 2, false));
}

TEST(CpuShare, NoticesTooFewCoresOrASmallQuota) {
  EXPECT_THAT(cpu_share(std::vector(3, Resources{"node", {0, 1}, 0, {}}), 2), FieldsAre(1, 3, true));
  EXPECT_THAT(cpu_share({{"node", {0, 1, 2, 3}, 2.5, {}}}, 0), FieldsAre(2, 1, false));
}

}  // namespace
}  // namespace gorgon
