#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "tests/exactness/rig.h"
#include "tests/harness/dice.h"
#include "worker/drafters/drafter.h"

// A wrong entry in a drafter's cache would cost speed, but change no answer. So this looks at its drafts.
namespace gorgon {
namespace {

using Nodes = std::vector<std::tuple<TokenId, int, float>>;
using Drafts = std::multimap<std::vector<TokenId>, Nodes>;  // By history.

// Notes what the drafter before it proposed. It needs the CPU backend.
class Onlooker : public Drafter {
 public:
  explicit Onlooker(Drafts& drafts) : drafts_(&drafts) {}

  std::vector<float> node_chances() const override { return {1, 0.5F, 0.4F, 0.3F, 0.2F, 0.1F}; }

  void propose(const DraftContext& context) override {
    for (int index = 0; index < context.segment_count; ++index) {
      if (context.verdicts[index].gained == 0) continue;
      const TokenId* history = context.table.history(context.segments[index].slot);
      const Slot& slot = context.table.slot(context.segments[index].slot);
      Nodes nodes;
      for (int node = 1; node < slot.draft.count; ++node)
        nodes.emplace_back(slot.draft.token(node), slot.draft.parent(node), slot.draft.chances[node]);
      drafts_->emplace(std::vector(history, history + slot.token_count), nodes);
    }
  }

 private:
  Drafts* drafts_;
};

RigOptions watched(DrafterKind kind, Drafts& drafts, int window) {
  RigOptions options = drafting_with(kind, 7);
  options.worker.max_seq_len = 96;
  options.worker.max_batch_size = 4;  // Few enough for the whole search.
  options.worker.max_step_rows = 64;
  options.worker.attention_window = window;
  options.last_drafter = [&drafts] { return std::make_unique<Onlooker>(drafts); };
  return options;
}

void run_under_load(RigOptions options) {
  options.worker.kv_cache_tokens = 96;
  options.worker.steps_in_flight = 2;
  Rig rig(options);
  Dice dice(1);
  const std::vector<TokenId> common = dice.tokens(50, options.vocab_size);
  std::vector<RequestId> ids;
  for (int index = 0; index < 8; ++index) {
    std::vector<TokenId> prompt(common.begin(), common.begin() + dice.pick({16, 32, 37}));
    for (const TokenId token : dice.tokens(dice.pick({1, 9}), options.vocab_size)) prompt.push_back(token);
    Request request = request_for(prompt, 45, 1);
    request.sampling.seed = index;
    request.sampling.n = index % 3 == 0 ? 3 : 1;
    request.speculate = index % 4 != 1;
    ids.push_back(rig.stepper().submit(request));
  }
  rig.stepper().finish();
  EXPECT_GT(rig.stepper().answer(ids.back()).usage.cached_tokens, 0);
  EXPECT_GT(rig.stats().speculation.accepted_tokens, 20);
  EXPECT_TRUE(rig.stats().preemptions > 0 || options.worker.attention_window > 0);
}

using DrafterCache = testing::TestWithParam<DrafterKind>;

TEST_P(DrafterCache, DraftsDependOnTheHistoryAlone) {
  if (tests_on_gpu()) GTEST_SKIP() << "The onlooker reads host memory";
  for (const int window : {0, 40}) {
    Drafts loaded;
    run_under_load(watched(GetParam(), loaded, window));
    ASSERT_GT(loaded.size(), 100);

    Drafts fresh;
    RigOptions alone = watched(GetParam(), fresh, window);
    alone.engine.prefix_cache = false;
    Rig rig(alone);
    for (const auto& [history, nodes] : loaded) {
      // The whole history is computed as a prompt, and a bias forces its last token.
      Request request = request_for({history.begin(), history.end() - 1}, 2);
      request.sampling.logit_bias = {{history.back(), 100}};
      if (std::ssize(history) >= alone.worker.max_seq_len) continue;
      fresh.clear();
      rig.complete(request);
      ASSERT_EQ(fresh.count(history), 1);
      ASSERT_EQ(nodes, fresh.find(history)->second) << "after " << history.size() << " tokens";
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Drafters, DrafterCache,
                         testing::Values(DrafterKind::Eagle3, DrafterKind::DFlash, DrafterKind::Model));

}  // namespace
}  // namespace gorgon
