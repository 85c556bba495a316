#include "worker/training/step_costs.h"

#include <algorithm>

#include "comm/watchdog.h"
#include "core/progress.h"

namespace gorgon {
namespace {

constexpr int kRepeats = 7;

// Declares a context to be cached, since what the KV holds does not change the time of a step.
StepPlan first_step(const StepLimits& limits, int context, int draft_nodes) {
  StepPlan plan;
  Admission& admission = plan.admissions.emplace_back();
  for (int position = 0; position < context; ++position)
    admission.tokens.push_back(position % limits.vocab_size);
  admission.cached = context - 1;
  for (int index = 0; index < ceil_div(context + kMaxTreeNodes, kPageTokens); ++index) {
    plan.page_edits.push_back({SlotId{0}, index, PageId{index}});
  }
  plan.segments.push_back({.kind = SegmentKind::Chain});
  plan.draft_nodes = draft_nodes;
  return plan;
}

double time_step(StepRunner& runner, int context, int nodes) {
  StepPlan tree;
  tree.segments.push_back({.kind = SegmentKind::Tree, .rows = nodes, .sampled_rows = nodes});
  tree.draft_nodes = nodes;
  runner.submit(first_step(runner.limits(), context, nodes));
  runner.collect();
  runner.submit(tree);
  return runner.collect().seconds;
}

}  // namespace

std::vector<StepCost> measure_step_costs(StepRunner& runner, int context, int most_nodes, World& world) {
  std::vector<StepCost> costs;
  for (const int nodes : {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48}) {
    if (nodes < most_nodes) costs.push_back({nodes});
  }
  costs.push_back({most_nodes});

  // Sizes take turns, so that a passing disturbance falls on all alike. The first round warms up.
  Progress progress("timing steps", kRepeats + 1, "rounds");
  std::vector<std::vector<double>> samples(costs.size());
  for (int round = 0; round <= kRepeats; ++round, progress.advance()) {
    for (size_t size = 0; size < costs.size(); ++size) {
      const Watchdog::Deadline deadline(world.watchdog(), "timing a step");
      const double seconds = time_step(runner, context, costs[size].nodes);
      if (round > 0) samples[size].push_back(seconds);
    }
  }
  for (size_t size = 0; size < costs.size(); ++size) {
    std::ranges::sort(samples[size]);
    costs[size].seconds = samples[size][kRepeats / 2];
  }
  return costs;
}

}  // namespace gorgon
