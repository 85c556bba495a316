#pragma once

#include <vector>

#include "tools/bench/step_costs.h"
#include "tools/train/trees/tree_search.h"

namespace gorgon {

struct TreeSize {
  int drafts = 0;
  double tokens_per_step = 1;
  double step_ms = 0;
  double speedup = 1;
};

// What the first nodes of a tuned tree give at each cost. The first cost is plain decoding's.
std::vector<TreeSize> weigh_sizes(const std::vector<StepCost>& costs, const GuessRecord& guesses);

bool any_tree_pays(const std::vector<TreeSize>& sizes);

}  // namespace gorgon
