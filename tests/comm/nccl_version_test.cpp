#include "comm/collectives/nccl_version.h"

#include <gtest/gtest.h>

namespace gorgon {
namespace {

TEST(NcclVersion, SymmetricSumsAreAvoidedWhereTheyDoNotWait) {
  for (const int version : {22803, 22809, 22902, 23004})
    EXPECT_FALSE(symmetric_sums_wait(version)) << version;
  for (const int version : {22703, 22707, 23007, 30000}) EXPECT_TRUE(symmetric_sums_wait(version)) << version;
}

TEST(NcclVersion, ReadsAsNvidiaWritesIt) { EXPECT_EQ(nccl_version_text(kOldestNccl), "2.27.3"); }

}  // namespace
}  // namespace gorgon
