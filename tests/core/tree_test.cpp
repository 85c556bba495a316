#include "core/tree.h"

#include <gmock/gmock.h>

#include <fstream>

#include "core/errors.h"
#include "core/ids.h"
#include "tests/harness/temp_folder.h"

namespace gorgon {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(MedusaChoices, GainTheirMissingAncestorsAndKeepTheirOrder) {
  EXPECT_EQ(to_medusa_choices(read_medusa_choices("[[0,0,0,0],[0,1,0],[1,0],[1,1],[0]]", 4)),
            "[[0],[0,0],[0,0,0],[0,0,0,0],[0,1],[0,1,0],[1],[1,0],[1,1]]");
}

TEST(MedusaChoices, LoadFromAFileThatWindowsSaved) {
  const TempFolder folder;
  const auto file = folder.path() / "tree.json";
  std::ofstream(file) << "\xEF\xBB\xBF[\r\n[1],\r\n[0]\r\n]\r\n";
  EXPECT_EQ(to_medusa_choices(read_medusa_choices(file, 1)), "[[1],[0]]");
}

TEST(MedusaChoices, AreRefusedByThePathAtFault) {
  std::string too_many = "[[0,0]";
  for (int rank = 1; rank < 63; ++rank) too_many += ",[" + std::to_string(rank) + "]";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[[0],[0,0,0,0]]", "[0,0,0,0] needs 4 heads, but there are 3"},
      {"[[0,0,0,0,0,0,0,0]]", "deeper than the limit of 7"},
      {"[[]]", "the path []"},
      {"[[-1]]", "the path [-1]"},
      {"[[63]]", "ranks from 0 to 62"},
      {"[[18446744073709551615]]", "ranks from 0 to 62"},
      {"[[0.5]]", "the path [0.5]"},
      {"[[0]", "not a JSON list"},
      {"no-such-file.json", "nor a readable file"},
      {too_many + "]", "with the path [62] and all ancestors"}};
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { read_medusa_choices(entry.first, 3); },
                ThrowsMessage<InputError>(HasSubstr(entry.second)));
  }
}

TEST(MedusaChoices, AFaultInAFileNamesTheFile) {
  const TempFolder folder;
  EXPECT_THAT([&] { read_medusa_choices(folder.write("tree.json", "[[0, 0]]"), 1); },
              ThrowsMessage<InputError>(HasSubstr("tree.json: the path [0,0] needs 2 heads")));
  EXPECT_THAT([&] { read_medusa_choices(folder.write("tree.json", "[[0],\n]"), 1); },
              ThrowsMessage<InputError>(HasSubstr("tree.json: not valid JSON: parse error at line 2")));
}

TEST(BestTree, TakesTheLikeliestNodesFirst) {
  EXPECT_EQ(to_medusa_choices(best_tree({{0.6F, 0.2F}, {0.5F, 0.1F}}, 4)), "[[0],[0,0],[1],[1,0]]");
  const MedusaTree tree = best_tree(typical_accuracies(5), 1000);
  ASSERT_EQ(tree.size(), kMaxTreeNodes);
  for (int node = 1; node < kMaxTreeNodes; ++node) {
    EXPECT_LT(tree[node].parent, node);
    EXPECT_LE(tree[node].chance, tree[node - 1].chance);
  }
}

}  // namespace
}  // namespace gorgon
