#include <gtest/gtest.h>

#include <algorithm>

#include "tests/coordinator/fake_runner.h"
#include "tests/coordinator/fixtures.h"
#include "tests/harness/stepper.h"

namespace gorgon {
namespace {

// A scheduler over a fake runner, with a record of its plans.
struct Watched {
  explicit Watched(const StepLimits& limits, bool prefix_cache = true)
      : runner(limits),
        stepper(runner,
                {.model_name = {}, .end_tokens = {}, .prefix_cache = prefix_cache, .fixed_tree = true}) {
    runner.seconds_of = [this](const StepPlan& plan) {
      plans.push_back(plan);
      return 0.001;
    };
  }

  int chain_rows() const {
    int rows = 0;
    for (const StepPlan& plan : plans) {
      for (const Segment& segment : plan.segments)
        rows += segment.kind == SegmentKind::Chain ? segment.rows : 0;
    }
    return rows;
  }

  FakeRunner runner;
  Stepper stepper;
  std::vector<StepPlan> plans;
};

TEST(Scheduler, ALongPromptRunsInChunksBesideDecoding) {
  StepLimits limits = roomy_limits();
  limits.max_rows = 64;
  Watched engine(limits);
  engine.stepper.submit(counting_request(4, 20, 250));
  engine.stepper.step();
  engine.stepper.complete(counting_request(200, 1));
  for (const int step : {1, 2, 3}) {
    ASSERT_EQ(engine.plans[step].segments.size(), 2);
    EXPECT_EQ(engine.plans[step].segments[0].kind, SegmentKind::Tree);
    EXPECT_EQ(engine.plans[step].segments[1].rows, 63);
  }
}

TEST(Scheduler, PlansAheadWithoutPassingMaxTokens) {
  StepLimits limits = roomy_limits();
  limits.steps_in_flight = 2;
  Watched engine(limits);
  const RequestId id = engine.stepper.submit(counting_request(4, 10));
  engine.stepper.step();
  EXPECT_EQ(engine.plans.size(), 2);
  engine.stepper.finish();
  EXPECT_EQ(engine.plans.size(), 10);
  EXPECT_EQ(engine.stepper.answer(id).usage.steps, 10);
}

TEST(Scheduler, FixedTreesTakeTurnsWhenRowsAreShort) {
  StepLimits limits = roomy_limits(kMaxTreeNodes);
  limits.max_rows = limits.max_sampled_rows = 150;
  Watched engine(limits);
  engine.runner.luck = 0;
  for (int count = 0; count < 3; ++count) engine.stepper.submit(counting_request(4, 21));
  engine.stepper.finish();
  ASSERT_EQ(engine.plans.size(), 1 + 3 * 20 / 2);
  for (const StepPlan& plan : std::span(engine.plans).subspan(1)) {
    EXPECT_EQ(std::ranges::count(plan.segments, kMaxTreeNodes, &Segment::rows), 2);
  }
}

TEST(Scheduler, SingleRowsDoNotShutOutAFixedTree) {
  for (const int beams : {1, 2}) {
    StepLimits limits = roomy_limits(kMaxTreeNodes);
    limits.max_rows = kMaxTreeNodes;
    Watched engine(limits);
    engine.runner.luck = 0;
    Request plain = counting_request(4, 100);
    plain.speculate = false;
    plain.sampling.num_beams = beams;
    const RequestId plain_id = engine.stepper.submit(plain);
    const RequestId tree_id = engine.stepper.submit(counting_request(4, 11));
    // The prompts take one step, and then the two alternate.
    for (int step = 0; step < 1 + 2 * 10; ++step) engine.stepper.step();
    EXPECT_EQ(engine.stepper.answer(tree_id).usage.completion_tokens, 11);
    engine.stepper.finish();
    EXPECT_EQ(engine.stepper.answer(plain_id).usage.completion_tokens, 100);
  }
}

TEST(Scheduler, DraftsLeaveRowsWithLogitsToAPromptThatIsScored) {
  StepLimits limits = roomy_limits(kMaxTreeNodes);
  limits.max_rows = 1024;
  limits.max_sampled_rows = 4 * kMaxTreeNodes + 1;
  Watched engine(limits);
  engine.runner.luck = 0;
  for (int count = 0; count < 4; ++count) engine.stepper.submit(counting_request(4, 100));
  engine.stepper.step();
  Request scored = counting_request(200, 1);
  scored.sampling.prompt_logprobs = 0;
  const RequestId id = engine.stepper.submit(scored);
  for (int step = 0; step < 2; ++step) engine.stepper.step();
  EXPECT_EQ(engine.stepper.answer(id).prompt_logprobs.size(), 199);
  EXPECT_TRUE(engine.stepper.answer(id).last);
}

TEST(Scheduler, ARequestMayDeclineDrafts) {
  Watched engine(roomy_limits(kMaxTreeNodes));
  Request request = counting_request(4, 10);
  request.speculate = false;
  EXPECT_EQ(engine.stepper.complete(request).usage.steps, 10);
  EXPECT_EQ(std::ranges::max(engine.plans, {}, &StepPlan::draft_nodes).draft_nodes, 1);
}

TEST(Scheduler, ReusesWholePagesButNeverTheLastToken) {
  Watched engine(roomy_limits());
  EXPECT_EQ(engine.stepper.complete(counting_request(48, 1)).usage.cached_tokens, 0);
  EXPECT_EQ(engine.stepper.complete(counting_request(48, 1)).usage.cached_tokens, 32);
  EXPECT_EQ(engine.stepper.complete(counting_request(49, 1)).usage.cached_tokens, 48);
  // The same tokens as the second and third pages, at other positions.
  EXPECT_EQ(engine.stepper.complete(counting_request(40, 1, 16)).usage.cached_tokens, 0);
  engine.stepper.scheduler().clear_prefix_cache();
  EXPECT_EQ(engine.stepper.scheduler().stats().pages.cached, 0);
  EXPECT_EQ(engine.stepper.complete(counting_request(49, 1)).usage.cached_tokens, 0);
}

TEST(Scheduler, EvictsTheLeastRecentlyUsedPrefixFromItsEnd) {
  StepLimits limits = roomy_limits();
  limits.page_count = 8;
  Watched engine(limits);
  for (const TokenId first : {0, 100, 0}) engine.stepper.complete(counting_request(49, 1, first));
  engine.stepper.complete(counting_request(33, 1, 200));
  EXPECT_EQ(engine.stepper.complete(counting_request(49, 1, 0)).usage.cached_tokens, 48);
  EXPECT_EQ(engine.stepper.complete(counting_request(49, 1, 100)).usage.cached_tokens, 32);
}

TEST(Scheduler, ChoicesAndBeamsShareThePromptWithoutThePrefixCache) {
  for (const int beams : {1, 6}) {
    Watched engine(roomy_limits(), false);
    Request request = counting_request(100, 5);
    request.sampling.n = 6;
    request.sampling.num_beams = beams;
    engine.stepper.submit(request);
    while (engine.stepper.step()) EXPECT_LE(engine.stepper.scheduler().stats().pages.referenced, 6 + 6 + 1);
    EXPECT_EQ(engine.chain_rows(), 100);
    EXPECT_EQ(engine.stepper.scheduler().stats().pages.free, 512);
  }
}

TEST(Scheduler, PreemptsTheYoungestRequest) {
  StepLimits limits = roomy_limits();
  limits.page_count = 8;
  Watched engine(limits);
  const RequestId older = engine.stepper.submit(counting_request(20, 100));
  engine.stepper.submit(counting_request(20, 100, 50));
  for (int step = 0; step < 100; ++step) engine.stepper.step();
  EXPECT_TRUE(engine.stepper.answer(older).last);
  const SchedulerStats stats = engine.stepper.scheduler().stats();
  EXPECT_EQ(std::tie(stats.preemptions, stats.running, stats.waiting), std::tuple(1, 0, 1));
}

TEST(Scheduler, TheCallersDraftsTakeOneStep) {
  Watched engine(roomy_limits());
  Request request = counting_request(4, 30);
  request.sampling.draft_token_ids = engine.stepper.complete(request).choices.at(0).token_ids;
  request.sampling.draft_token_ids[25] ^= 1;
  const Usage usage = engine.stepper.complete(request).usage;
  EXPECT_EQ(usage.accepted_draft_tokens, 25);
  EXPECT_EQ(usage.steps, 1 + 4);
}

TEST(Scheduler, CountsAcceptedDraftsByDepthAndNode) {
  StepLimits limits = roomy_limits();
  limits.node_chances = {1, 0, 1, 1, 0};
  Watched engine(limits);
  engine.stepper.complete(counting_request(4, 1 + 5 * 3));
  const SpeculationStats stats = engine.stepper.scheduler().stats().speculation;
  EXPECT_EQ(std::tie(stats.tree_rows, stats.drafts, stats.draft_tokens, stats.accepted_tokens),
            std::tuple(5, 5, 20, 10));
  EXPECT_EQ(stats.accepted_by_depth, (std::array<int64_t, kMaxDraftDepth>{5, 5}));
  EXPECT_EQ(stats.accepted_by_node, (std::array<int64_t, kMaxTreeNodes>{5, 0, 5, 5}));
  EXPECT_EQ(stats.verified_by_node, (std::array<int64_t, kMaxTreeNodes>{5, 5, 5, 5, 5}));
}

}  // namespace
}  // namespace gorgon
