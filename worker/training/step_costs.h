#pragma once

#include <vector>

#include "comm/world.h"
#include "core/step.h"

namespace gorgon {

struct StepCost {
  int nodes = 1;  // One node is plain decoding, without drafting.
  double seconds = 0;
};

// Median times of one sequence's steps after `context` tokens, for trees of up to `most_nodes` nodes.
// The first is plain decoding's. Every rank calls it.
std::vector<StepCost> measure_step_costs(StepRunner& runner, int context, int most_nodes, World& world);

}  // namespace gorgon
