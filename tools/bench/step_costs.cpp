#include "tools/bench/step_costs.h"

#include <algorithm>
#include <random>

#include "comm/watchdog.h"
#include "core/io/progress.h"
#include "tools/bench/timing.h"

namespace gorgon {
namespace {

constexpr int kRepeats = 7;

// Declares the contexts to be cached, since what the KV holds does not change the time of a step.
StepPlan first_step(const StepLimits& limits, int batch, int context, int draft_nodes) {
  StepPlan plan;
  for (int index = 0; index < batch; ++index) {
    const SlotId slot{index};
    Admission& admission = plan.admissions.emplace_back();
    admission.slot = slot;
    admission.tokens = random_prompt(limits, context, index);
    admission.cached = context - 1;
    for (int page = 0; page < ceil_div(context + kMaxTreeNodes, kPageTokens); ++page) {
      plan.page_edits.push_back(
          {slot, page, PageId{static_cast<int>(plan.page_edits.size() % limits.page_count)}});
    }
    plan.segments.push_back({.slot = slot, .kind = SegmentKind::Chain});
  }
  plan.draft_nodes = draft_nodes;
  return plan;
}

double seconds_of(StepRunner& runner, const StepPlan& plan) {
  runner.submit(plan);
  return runner.collect().seconds;
}

double time_step(StepRunner& runner, int context, int nodes) {
  StepPlan tree;
  tree.segments.push_back({.kind = SegmentKind::Tree, .rows = nodes, .sampled_rows = nodes});
  tree.draft_nodes = nodes;
  seconds_of(runner, first_step(runner.limits(), 1, context, nodes));
  return seconds_of(runner, tree);
}

}  // namespace

std::vector<TokenId> random_prompt(const StepLimits& limits, int tokens, int seed) {
  std::mt19937 random(seed);
  std::uniform_int_distribution<TokenId> any_token(0, limits.vocab_size - 1);
  std::vector<TokenId> prompt(tokens);
  std::ranges::generate(prompt, [&] { return any_token(random); });
  return prompt;
}

double time_drafting(StepRunner& runner, int batch, int context, int steps) {
  const StepLimits& limits = runner.limits();
  batch = std::min({batch, limits.slot_count, limits.max_rows});
  context = std::min(context, limits.max_seq_len);
  const StepPlan drafting = first_step(limits, batch, context, kMaxTreeNodes);
  const StepPlan plain = first_step(limits, batch, context, 1);
  return median_of_runs(steps, [&] { return seconds_of(runner, drafting) - seconds_of(runner, plain); });
}

std::vector<StepCost> measure_step_costs(StepRunner& runner, int context, int most_nodes, World& world,
                                         const std::function<bool()>& out_of_time) {
  std::vector<StepCost> costs;
  for (const int nodes : {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48}) {
    if (nodes < most_nodes) costs.push_back({nodes});
  }
  costs.push_back({most_nodes});

  // Sizes take turns, so that a passing disturbance falls on all alike. The first round warms up.
  Progress progress("timing steps", kRepeats + 1, "rounds");
  std::vector<std::vector<double>> samples(costs.size());
  for (int round = 0; round <= kRepeats && (round < 2 || !out_of_time()); ++round, progress.advance()) {
    for (size_t size = 0; size < costs.size(); ++size) {
      const Watchdog::Deadline deadline(world.watchdog(), "timing a step");
      const double seconds = time_step(runner, context, costs[size].nodes);
      if (round > 0) samples[size].push_back(seconds);
    }
  }
  for (size_t size = 0; size < costs.size(); ++size) costs[size].seconds = median(samples[size]);
  return costs;
}

}  // namespace gorgon
