#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "tests/exactness/rig.h"
#include "tests/harness/dice.h"

// What a request may set for itself: its window, its tree, and the token sequences that end it or are banned.
namespace gorgon {
namespace {

using testing::HasSubstr;

constexpr int kVocab = 7;  // So few that random heads are often right.

RigOptions with_medusa(const IntLists& choices = {}) {
  RigOptions options = drafting_with(DrafterKind::Medusa, kVocab);
  if (!choices.empty()) options.worker.medusa_choices = fmt::format("{}", choices);
  return options;
}

Request long_request() {
  Request request = request_for(Dice(1).tokens(70, kVocab), 60, 1);
  request.sampling.logprobs = 0;
  return request;
}

std::string refusal(RigOptions options, const std::function<void(SamplingParams&)>& change) {
  Request request = long_request();
  change(request.sampling);
  try {
    Rig(std::move(options)).complete(request);
  } catch (const RequestError& error) {
    return error.what();
  }
  return "accepted";
}

TEST(RequestWindow, EqualsTheServersAlsoAfterThePromptWasCachedWithoutIt) {
  Rig shared(with_medusa());
  const Update whole = shared.complete(long_request());
  for (const AttentionWindow window : {AttentionWindow{20, 0}, {20, 4}, {37, 4}, {37, 18}}) {
    RigOptions options = with_medusa();
    options.worker.attention_window = window.size;
    options.worker.sink_tokens = window.sinks;
    const Update expected = Rig(options).complete(long_request());
    ASSERT_NE(expected.choices.at(0).cumulative_logprob, whole.choices.at(0).cumulative_logprob);

    Request request = long_request();
    request.sampling.attention_window = window.size;
    request.sampling.sink_tokens = window.sinks;
    for (const int cached : {0, 64}) {
      const Update answer = shared.complete(request);
      expect_same_answer(answer, expected);
      EXPECT_EQ(answer.usage.cached_tokens, cached);
    }
  }
  expect_same_answer(shared.complete(long_request()), whole);
}

TEST(RequestWindow, StaysWithinTheServers) {
  RigOptions windowed;
  windowed.worker.attention_window = 32;
  EXPECT_THAT(refusal(windowed, [](auto& params) { params.attention_window = 33; }),
              HasSubstr("at most the engine's own, 32"));
  EXPECT_EQ(refusal(windowed, [](auto& params) { params.sink_tokens = 16; }), "accepted");
  EXPECT_THAT(refusal(windowed, [](auto& params) { params.sink_tokens = 17; }), HasSubstr("from 0 to 16"));
  EXPECT_THAT(refusal({}, [](auto& params) { params.sink_tokens = 4; }), HasSubstr("needs attention_window"));
  EXPECT_THAT(refusal({}, [](auto& params) { params.attention_window = 15; }), HasSubstr("from 16 to"));
  const auto many_sinks = [](SamplingParams& params) {
    params.attention_window = 200;
    params.sink_tokens = 65;
  };
  EXPECT_THAT(refusal({}, many_sinks), HasSubstr("from 0 to 64"));
}

TEST(RequestTree, TakesTheStepsOfAServerWithThatTreeInAMixedBatch) {
  const std::vector<IntLists> trees{
      {{0}}, {{1}, {2}, {1, 0}, {1, 0, 3, 2}}, {{0, 0}, {3, 1}, {4}, {5}, {6, 2}}, {}};
  RigOptions options = with_medusa();
  options.worker.drafters.push_back(DrafterKind::Ngram);
  Rig shared(options);
  std::vector<RequestId> ids;
  for (const IntLists& tree : trees) {
    Request request = long_request();
    request.sampling.medusa_choices = tree;
    ids.push_back(shared.stepper().submit(request));
  }
  shared.stepper().finish();

  std::set<int> step_counts;
  for (size_t index = 0; index < trees.size(); ++index) {
    const Update alone =
        Rig(trees[index].empty() ? options : with_medusa(trees[index])).complete(long_request());
    expect_same_answer(shared.stepper().answer(ids[index]), alone);
    EXPECT_EQ(shared.stepper().answer(ids[index]).usage.steps, alone.usage.steps) << "tree " << index;
    step_counts.insert(alone.usage.steps);
  }
  EXPECT_EQ(step_counts.size(), trees.size());
}

TEST(RequestTree, TopKPrunesTheServersTree) {
  Rig rig(with_medusa({{0}, {1}, {2}, {0, 0}, {0, 1}, {2, 0}, {1, 0}, {1, 0, 5}}));
  Request request = long_request();
  request.sampling.medusa_heads_top_k = {2, 1};
  const int steps = rig.complete(request).usage.steps;
  EXPECT_EQ(rig.stats().speculation.draft_tokens, 5 * (steps - 1));
  request.sampling.medusa_heads_top_k = {0};
  EXPECT_EQ(rig.complete(request).usage.steps, 60);
}

TEST(RequestTree, IsRefusedWhereTheHeadsCannotFillIt) {
  const auto choosing = [](const IntLists& tree) {
    return [tree](SamplingParams& params) { params.medusa_choices = tree; };
  };
  EXPECT_THAT(refusal(drafting_with(DrafterKind::Ngram), choosing({{0}})), HasSubstr("needs Medusa heads"));
  EXPECT_THAT(refusal(with_medusa(), choosing({{0, 0, 0, 0, 0}})),
              HasSubstr("needs 5 heads, but there are 4"));
  EXPECT_THAT(refusal(with_medusa(), choosing({{-1}})), HasSubstr("ranks from 0"));
  EXPECT_THAT(refusal(with_medusa({{0}, {1}}), choosing({{16}})), HasSubstr("from 0 to 15"));
  EXPECT_THAT(refusal(with_medusa({{0}, {1}}), choosing({{0, 0, 0}})), HasSubstr("have at most 2"));
  EXPECT_THAT(refusal(with_medusa(), choosing({{}})), HasSubstr("lists of 1 to 7"));
}

class TokenSequences : public testing::Test {
 protected:
  Rig rig_{with_medusa()};
  Request request_ = long_request();
  std::vector<TokenId> free_ = rig_.complete(request_).choices.at(0).token_ids;
  std::vector<TokenId> sequence_{free_.cbegin() + 20, free_.cbegin() + 24};

  std::vector<TokenId>::const_iterator find_in(const std::vector<TokenId>& tokens) const {
    return std::search(tokens.begin(), tokens.end(), sequence_.begin(), sequence_.end());
  }
};

TEST_F(TokenSequences, AStopEndsTheOutputAndIsCutFromTheText) {
  const auto found = find_in(free_);
  const auto end = found + std::ssize(sequence_);
  // The second begins like the output and then fails, so tokens that were held back must still come.
  request_.sampling.stop_token_sequences = {sequence_,
                                            {free_[0], free_[1], (free_[2] + 1) % kVocab, 0, 0, 0}};
  ChoiceUpdate choice = rig_.complete(request_).choices.at(0);
  EXPECT_EQ(choice.finish_reason, FinishReason::Stop);
  EXPECT_EQ(choice.token_ids, std::vector(free_.cbegin(), end));
  EXPECT_EQ(choice.text, std::string(free_.cbegin(), found));

  request_.sampling.include_stop_str_in_output = true;
  EXPECT_EQ(rig_.complete(request_).choices.at(0).text, std::string(free_.cbegin(), end));
  request_.sampling.include_stop_str_in_output = false;
  request_.sampling.max_tokens = static_cast<int>(end - free_.cbegin()) - 1;
  choice = rig_.complete(request_).choices.at(0);
  EXPECT_EQ(choice.finish_reason, FinishReason::Length);
  EXPECT_EQ(choice.text, std::string(free_.cbegin(), end - 1));
}

TEST_F(TokenSequences, AStopWaitsForMinTokensAndDoesNotBeginInThePrompt) {
  request_.sampling.stop_token_sequences = {
      {prompt_of(request_).back(), free_[0], free_[1], free_[2], free_[3]}, sequence_};
  request_.sampling.min_tokens = 24;
  EXPECT_GT(rig_.complete(request_).choices.at(0).token_ids.size(), 24);
  request_.sampling.min_tokens = 0;
  EXPECT_GT(rig_.complete(request_).choices.at(0).token_ids.size(), 4);
}

TEST_F(TokenSequences, ABadOneLosesOnlyItsLastToken) {
  const auto kept = find_in(free_) + std::ssize(sequence_) - free_.cbegin() - 1;
  request_.sampling.bad_token_sequences = {sequence_};
  const std::vector<TokenId> tokens = rig_.complete(request_).choices.at(0).token_ids;
  EXPECT_EQ(find_in(tokens), tokens.end());
  EXPECT_EQ(std::ranges::mismatch(tokens, free_).in1 - tokens.begin(), kept);
}

TEST_F(TokenSequences, BadOnesAreRefused) {
  for (const auto field : {&SamplingParams::stop_token_sequences, &SamplingParams::bad_token_sequences}) {
    for (const IntLists& lists :
         {IntLists{{1}, {}}, IntLists{{kVocab}}, IntLists(513, {1}), IntLists{std::vector(2049, 1)}})
      EXPECT_THAT(refusal(with_medusa(), [&](auto& params) { params.*field = lists; }),
                  HasSubstr("_token_sequences"));
  }
}

}  // namespace
}  // namespace gorgon
