#include "tools/train/trees/tree_sizes.h"

#include <algorithm>

namespace gorgon {

std::vector<TreeSize> weigh_sizes(const std::vector<StepCost>& costs, const GuessRecord& guesses) {
  std::vector<int> node_counts(costs.size());
  std::ranges::transform(costs, node_counts.begin(), &StepCost::nodes);
  const std::vector<double> tokens = unseen_tokens_per_step(guesses, node_counts.back() - 1, node_counts);
  std::vector<TreeSize> sizes;
  for (size_t index = 0; index < costs.size(); ++index) {
    const StepCost& cost = costs[index];
    sizes.push_back({cost.nodes - 1, tokens[index], 1000 * cost.seconds,
                     tokens[index] * costs[0].seconds / cost.seconds});
  }
  return sizes;
}

bool any_tree_pays(const std::vector<TreeSize>& sizes) {
  return std::ranges::any_of(sizes, [](const TreeSize& size) { return size.drafts > 0 && size.speedup > 1; });
}

}  // namespace gorgon
