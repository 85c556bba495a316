#include <gtest/gtest.h>

#include <algorithm>

#include "tests/exactness/rig.h"
#include "tests/harness/dice.h"

// Faults that users met in other engines. `plain_` gives the right results.
namespace gorgon {
namespace {

constexpr int kVocab = 40;

class Cases : public testing::Test {
 protected:
  // Verifies 63 drafts in each step. On the CPU, they hold long runs of these requests' answers.
  RigOptions speculating_on(const std::vector<Request>& requests) {
    if (tests_on_gpu()) return drafting_with(DrafterKind::Medusa);
    RigOptions options;
    for (const Request& request : requests) {
      options.scripts.push_back(whole_sequence(request, plain_.complete(request).choices.at(0)));
    }
    return options;
  }

  // The indices at which a token of the story appears for the first time.
  std::vector<int> debuts() const {
    std::vector<int> indices;
    for (auto token = story_.begin(); token != story_.end(); ++token) {
      if (std::find(story_.begin(), token, *token) == token)
        indices.push_back(static_cast<int>(token - story_.begin()));
    }
    return indices;
  }

  std::vector<TokenId> story_until(int end) const { return {story_.begin(), story_.begin() + end}; }
  std::string text_until(int end) const { return {story_.begin(), story_.begin() + end}; }

  Rig plain_;
  const Request request_ = request_for({1, 2, 3}, 24, 1);
  const std::vector<TokenId> story_ = plain_.complete(request_).choices.at(0).token_ids;
  Rig drafting_{speculating_on({request_})};
};

TEST_F(Cases, TheReplayingDrafterForcesLongRuns) {
  if (tests_on_gpu()) GTEST_SKIP() << "The replaying drafter reads host memory";
  EXPECT_LE(drafting_.complete(request_).usage.steps, 8);
}

TEST_F(Cases, AnEndTokenInsideARunEndsTheOutput) {
  for (const int index : debuts()) {
    Request request = request_;
    request.sampling.stop_token_ids = {story_[index]};
    const ChoiceUpdate choice = drafting_.complete(request).choices.at(0);
    EXPECT_EQ(choice.token_ids, story_until(index + 1));
    EXPECT_EQ(choice.text, text_until(index));
    EXPECT_EQ(choice.finish_reason, FinishReason::Stop);
  }
}

TEST_F(Cases, OfTwoStopsInOneRunTheEarlierCuts) {
  const std::vector<int> indices = debuts();
  for (size_t next = 1; next < indices.size(); ++next) {
    const int earlier = indices[next - 1];
    Request request = request_;
    request.sampling.stop = {std::string(1, static_cast<char>(story_[indices[next]])),
                             std::string(1, static_cast<char>(story_[earlier]))};
    request.sampling.logprobs = 2;
    const Update answer = drafting_.complete(request);
    EXPECT_EQ(answer.choices.at(0).text, text_until(earlier));
    EXPECT_EQ(answer.usage.completion_tokens, earlier + 1);
    expect_same_answer(answer, plain_.complete(request));
  }
}

TEST_F(Cases, MaxTokensIsMetExactly) {
  for (int limit = 1; limit <= 12; ++limit) {
    Request request = request_;
    request.sampling.max_tokens = limit;
    const ChoiceUpdate choice = drafting_.complete(request).choices.at(0);
    EXPECT_EQ(choice.token_ids, story_until(limit));
    EXPECT_EQ(choice.finish_reason, FinishReason::Length);
  }
}

TEST_F(Cases, TheEndOfTheContextIsMetExactly) {
  for (int room = 10; room <= 18; ++room) {
    RigOptions options = speculating_on({request_});
    options.worker.max_seq_len = 3 + room;
    const ChoiceUpdate choice = Rig(options).complete(request_).choices.at(0);
    EXPECT_EQ(choice.token_ids, story_until(room));
    EXPECT_EQ(choice.finish_reason, FinishReason::Length);
  }
}

TEST_F(Cases, EitherOfTwoEndTokensStops) {
  const int earlier = debuts().at(3);
  const TokenId first = story_[earlier];
  const TokenId second = story_[debuts().at(5)];
  for (const std::vector<TokenId>& end_tokens : {std::vector{first, second}, std::vector{second, first}}) {
    RigOptions options = speculating_on({request_});
    options.engine.end_tokens = end_tokens;
    Rig rig(options);
    EXPECT_EQ(rig.complete(request_).choices.at(0).token_ids, story_until(earlier + 1));
    Request request = request_;
    request.sampling.ignore_eos = true;
    EXPECT_EQ(rig.complete(request).choices.at(0).token_ids, story_);
  }
}

TEST_F(Cases, TreesCrossPageEdges) {
  for (int length = 14; length <= 18; ++length) {
    const Request request = request_for(Dice(length).tokens(length, kVocab), 40);
    Rig rig(speculating_on({request}));
    expect_same_answer(rig.complete(request), plain_.complete(request));
    const SchedulerStats stats = rig.stats();
    EXPECT_GT(stats.speculation.draft_tokens, kPageTokens * stats.speculation.drafts);
    EXPECT_EQ(stats.pages.free + stats.pages.cached, stats.pages.total);
  }
}

TEST_F(Cases, AFragmentedPoolStillGivesACacheHit) {
  Dice dice(5);
  std::vector<TokenId> prompt = dice.tokens(50, kVocab);
  const Request first = request_for(prompt, 20);
  std::reverse(prompt.begin() + 40, prompt.end());
  const Request second = request_for(prompt, 20);
  RigOptions options = speculating_on({first, second});
  options.worker.kv_cache_tokens = 320;
  Rig rig(options);
  for (int count = 0; count < 12; ++count) {
    rig.stepper().submit(request_for(dice.tokens(dice.between(5, 60), kVocab), dice.between(1, 30)));
  }
  rig.stepper().finish();

  expect_same_answer(rig.complete(first), plain_.complete(first));
  const Update answer = rig.complete(second);
  EXPECT_EQ(answer.usage.cached_tokens, 32);
  expect_same_answer(answer, Rig().complete(second));
}

TEST_F(Cases, TopLogprobsSurviveSpeculation) {
  Request request = request_;
  request.sampling.logprobs = 5;
  const Update answer = drafting_.complete(request);
  EXPECT_EQ(answer.choices.at(0).logprobs.at(23).top.size(), 5);
  expect_same_answer(answer, plain_.complete(request));
}

TEST_F(Cases, ASeedGivesTheSameAloneAndInABatch) {
  EXPECT_EQ(drafting_.complete(request_).choices.at(0).token_ids, story_);
  for (TokenId token = 0; token < 7; ++token) drafting_.stepper().submit(request_for({token, token}, 30, 1));
  EXPECT_EQ(drafting_.complete(request_).choices.at(0).token_ids, story_);
}

TEST(Window, GenerationGoesOnInConstantMemoryWithTheTreeOn) {
  RigOptions options;
  options.worker.attention_window = 36;
  options.worker.sink_tokens = 4;
  options.worker.max_seq_len = 700;  // The model's own limit is 256.
  const Request request = request_for(Dice(3).tokens(150, kVocab), 500, 1);
  const Update expected = Rig(options).complete(request);
  ASSERT_EQ(expected.usage.completion_tokens, 500);

  options.worker.drafters = {DrafterKind::Medusa};
  options.worker.kv_cache_tokens = 80;
  Rig rig(options);
  expect_same_answer(rig.complete(request), expected);
  EXPECT_EQ(rig.stats().preemptions, 0);
  EXPECT_GT(rig.stats().speculation.accepted_tokens, 50);
}

TEST(Padding, IsNotCountedAsDrafts) {
  RigOptions options = drafting_with(DrafterKind::Ngram);
  options.engine.fixed_tree = true;
  Rig rig(options);
  // Each answer is forced, so its one tree is known: a lookup finds nothing, and then one path.
  const auto drafts_after = [&](std::vector<TokenId> prompt) {
    Request request = request_for(std::move(prompt), 2, 0);
    request.sampling.logit_bias = {{9, 100}};
    rig.stepper().submit(request);
    rig.stepper().finish();
    return rig.stats().speculation.draft_tokens;
  };
  EXPECT_EQ(drafts_after({3, 4, 5}), 0);
  EXPECT_EQ(drafts_after({6, 9, 7}), kMaxDraftDepth);
}

}  // namespace
}  // namespace gorgon
