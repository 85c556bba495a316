#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "tests/exactness/rig.h"
#include "tests/harness/dice.h"
#include "worker/drafters/drafter.h"

// For a small tree the drafters skip work. Skipping too much would cost speed, but change no answer.
namespace gorgon {
namespace {

constexpr int kVocabSize = 24;

// Notes where the drafters before it write.
class DraftFinder : public Drafter {
 public:
  explicit DraftFinder(const DraftTree*& draft) : draft_(&draft) {}

  std::vector<float> node_chances() const override { return {1}; }
  void propose(const DraftContext& context) override { *draft_ = &context.table.slot(SlotId{0}).draft; }

 private:
  const DraftTree** draft_;
};

std::vector<std::pair<TokenId, int>> first_nodes(const DraftTree& tree, int count) {
  std::vector<std::pair<TokenId, int>> nodes;
  for (int node = 1; node < count; ++node) nodes.emplace_back(tree.token(node), tree.parent(node));
  return nodes;
}

TEST(SmallDraft, IsTheStartOfTheWholeOne) {
  for (const DrafterKind kind : {DrafterKind::Medusa, DrafterKind::Ngram, DrafterKind::Eagle3,
                                 DrafterKind::Recurrent, DrafterKind::DFlash, DrafterKind::Model}) {
    const DraftTree* draft = nullptr;
    RigOptions options = drafting_with(kind, kVocabSize);
    options.last_drafter = [&] { return std::make_unique<DraftFinder>(draft); };
    Rig rig(options);
    Dice dice(first_seed());
    for (int round = 0; round < 8; ++round) {
      const std::vector<TokenId> prompt = dice.tokens(200, kVocabSize);
      const auto drafted = [&](int nodes) {
        rig.run_prompt(prompt, nodes);
        return read_array(rig.backend(), draft, 1).front();
      };
      const DraftTree whole = drafted(kMaxTreeNodes);
      ASSERT_GT(whole.count, 8);
      for (int nodes = 2; nodes < kMaxTreeNodes; nodes *= 2) {
        ASSERT_EQ(first_nodes(drafted(nodes), nodes), first_nodes(whole, nodes))
            << nodes << " nodes of drafter " << static_cast<int>(kind);
      }
    }
  }
}

}  // namespace
}  // namespace gorgon
