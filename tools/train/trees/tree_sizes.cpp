#include "tools/train/trees/tree_sizes.h"

namespace gorgon {

std::vector<TreeSize> weigh_sizes(const std::vector<StepCost>& costs, const GuessRecord& guesses,
                                  const MedusaTree& tree) {
  std::vector<TreeSize> sizes;
  for (const StepCost& cost : costs) {
    const double tokens = tokens_per_step(guesses, tree, cost.nodes);
    sizes.push_back({cost.nodes - 1, tokens, 1000 * cost.seconds, tokens * costs[0].seconds / cost.seconds});
  }
  return sizes;
}

}  // namespace gorgon
