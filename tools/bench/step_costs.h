#pragma once

#include <functional>
#include <vector>

#include "comm/world.h"
#include "core/step.h"

// Times of a runner's steps on the device, while no engine runs. Every rank makes the same calls.
namespace gorgon {

std::vector<TokenId> random_prompt(const StepLimits& limits, int tokens, int seed);

// The median of what drafting for a whole batch adds to a step. What does not fit is cut.
double time_drafting(StepRunner& runner, int batch, int context, int steps);

struct StepCost {
  int nodes = 1;  // One node is plain decoding, without drafting.
  double seconds = 0;
};

// Median times of one sequence's steps after `context` tokens, for trees of up to `most_nodes` nodes.
// The first is plain decoding's. It takes fewer samples if time runs out, as it must on all ranks together.
std::vector<StepCost> measure_step_costs(StepRunner& runner, int context, int most_nodes, World& world,
                                         const std::function<bool()>& out_of_time);

}  // namespace gorgon
