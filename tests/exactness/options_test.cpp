#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "tests/exactness/naive_sampler.h"
#include "tests/exactness/random_options.h"
#include "tests/exactness/rig.h"

namespace gorgon {
namespace {

constexpr double kTolerance = 2e-4;
constexpr double kLeastReported = 1e-13;  // The kernels drop what lies 32 nats below the best token.

std::vector<double> raw_probabilities(const std::vector<float>& logits) {
  return naive::softmax(std::vector<double>(logits.begin(), logits.end()));
}

void expect_score(const TokenScore& score, TokenId token, const std::vector<double>& probabilities,
                  int alternatives) {
  EXPECT_NEAR(score.logprob, std::log(probabilities[token]), kTolerance);
  std::vector<double> best(std::min<size_t>(alternatives, probabilities.size()));
  std::ranges::partial_sort_copy(probabilities, best, std::greater{});
  EXPECT_GE(std::ssize(score.top),
            std::ranges::count_if(best, [](double value) { return value > kLeastReported; }));
  for (size_t rank = 0; rank < score.top.size(); ++rank) {
    EXPECT_NEAR(score.top[rank].logprob, std::log(best.at(rank)), kTolerance);
    EXPECT_NEAR(score.top[rank].logprob, std::log(probabilities[score.top[rank].token]), kTolerance);
  }
}

bool is_drawn(TokenId token, const std::vector<double>& probabilities, const SamplingParams& params,
              int choice, size_t position) {
  const std::vector<double> scores =
      naive::noisy_scores(probabilities, params.seed.value(), choice, position);
  return scores[token] > std::ranges::max(scores) - kTolerance;
}

// Calls `visit` with each output token, its index, the raw logits before it and the naive distribution.
template <class Visit>
void for_each_token(Rig& model, const Request& request, const ChoiceUpdate& choice, Visit visit) {
  const std::vector<TokenId> tokens = whole_sequence(request, choice);
  const std::vector<std::vector<float>> logits = model.logits_after(tokens);
  const size_t prompt_length = prompt_of(request).size();
  for (size_t position = prompt_length; position < tokens.size(); ++position) {
    visit(tokens[position], position - prompt_length, logits[position - 1],
          naive::next_token_distribution(request.sampling, std::span(tokens).first(position), prompt_length,
                                         logits[position - 1]));
  }
}

int check_choice(Rig& model, const Request& request, const ChoiceUpdate& choice) {
  const SamplingParams& params = request.sampling;
  int checked = 0;
  double cumulative = 0;
  for_each_token(
      model, request, choice,
      [&](TokenId token, size_t index, const std::vector<float>& logits, const naive::Distribution& next) {
        const std::vector<double> raw = raw_probabilities(logits);
        cumulative += std::log(raw[token]);
        if (next.is_borderline) return;
        ++checked;
        EXPECT_TRUE(
            is_drawn(token, next.probabilities, params, choice.index, prompt_of(request).size() + index));
        expect_score(choice.logprobs.at(index), token, params.normalize_logprobs ? next.probabilities : raw,
                     params.logprobs.value());
      });
  if (choice.finish_reason) {
    EXPECT_NEAR(choice.cumulative_logprob.value(), cumulative, 10 * kTolerance);
  }
  return checked;
}

struct Scale {
  int vocab_size;
  int requests;
};

class Options : public testing::TestWithParam<Scale> {};

TEST_P(Options, TokensAndScoresAreTheNaiveOnes) {
  const int vocab_size = GetParam().vocab_size;
  RigOptions options = drafting_with(DrafterKind::Medusa, vocab_size);
  options.worker.drafters.push_back(DrafterKind::Ngram);
  options.worker.max_draft_len = 15;
  Rig engine(options);
  Rig model(options);
  int checked = 0;
  for (int count = 0; count < GetParam().requests && !HasFailure(); ++count) {
    SCOPED_TRACE(testing::Message() << "seed " << first_seed() + count);
    Dice dice(first_seed() + count);
    Request request = request_for(dice.tokens(dice.between(1, 20), vocab_size), vocab_size > 100 ? 6 : 24);
    SamplingParams& params = request.sampling;
    draw_sampling_options(params, dice, vocab_size);
    params.n = dice.between(1, 2);
    params.normalize_logprobs = !dice.one_in(4);
    params.logprobs = params.normalize_logprobs ? kMaxTopLogprobs : dice.between(0, 5);
    for (const ChoiceUpdate& choice : engine.complete(request).choices)
      checked += check_choice(model, request, choice);
  }
  EXPECT_GT(checked, 4 * GetParam().requests);
}

// The largest vocabulary takes two of the sampler's tiles.
INSTANTIATE_TEST_SUITE_P(Vocabularies, Options,
                         testing::Values(Scale{7, 100}, Scale{40, 100}, Scale{4301, 20}),
                         [](const auto& test) { return std::to_string(test.param.vocab_size); });

TEST(PromptLogprobs, AreRawWhateverTheOptionsAlsoAfterACacheHit) {
  RigOptions options;
  options.worker.max_step_rows = 64;
  Rig engine(options);
  Request request = request_for(Dice(1).tokens(150, options.vocab_size), 1, 0.5F);
  engine.complete(request);
  ASSERT_EQ(engine.complete(request).usage.cached_tokens, 144);

  request.sampling.prompt_logprobs = 3;
  request.sampling.repetition_penalty = 2;
  request.sampling.no_repeat_ngram_size = 1;
  request.sampling.max_tokens = 0;
  const Update answer = engine.complete(request);
  const std::vector<TokenId>& prompt = prompt_of(request);
  const std::vector<std::vector<float>> logits = Rig().logits_after(prompt);
  EXPECT_FALSE(answer.error);
  EXPECT_EQ(answer.usage.completion_tokens, 0);
  ASSERT_EQ(answer.prompt_logprobs.size(), prompt.size() - 1);
  for (size_t index = 0; index + 1 < prompt.size(); ++index) {
    expect_score(answer.prompt_logprobs[index], prompt[index + 1], raw_probabilities(logits[index]), 3);
  }
}

TEST(TypicalAcceptance, TakesOnlyLikelyDraftsAndSavesSteps) {
  Rig engine(drafting_with(DrafterKind::Medusa));
  Request request = request_for({3, 4, 5}, 150, 0.9F);
  const Update exact = engine.complete(request);
  request.sampling.acceptance = Acceptance::Typical;
  const Update typical = engine.complete(request);
  EXPECT_LT(typical.usage.steps, exact.usage.steps * 3 / 4);

  Rig model;
  for_each_token(
      model, request, typical.choices.at(0),
      [&](TokenId token, size_t index, const std::vector<float>&, const naive::Distribution& next) {
        double entropy = 0;
        for (const double chance : next.probabilities) entropy -= chance * std::log(chance + 1e-5);
        const bool is_typical =
            next.probabilities[token] > std::min(0.09, 0.3 * std::exp(-entropy)) - kTolerance;
        EXPECT_TRUE(is_typical || is_drawn(token, next.probabilities, request.sampling, 0, 3 + index));
      });

  request.sampling.temperature = 0;
  expect_same_answer(engine.complete(request), engine.complete(request_for({3, 4, 5}, 150)));
}

TEST(CallerDrafts, AThresholdTakesExactlyTheDraftsAboveIt) {
  constexpr int kVocab = 40;
  Rig engine;
  const std::vector<double> target = raw_probabilities(Rig().logits_after(std::vector{3, 4, 5}).back());
  for (TokenId draft = 0; draft < kVocab; ++draft) {
    Request request = request_for({3, 4, 5}, 2, 1);
    request.sampling.draft_token_ids = {draft};
    request.sampling.draft_logits.resize(kVocab);
    request.sampling.draft_acceptance_threshold = 0.6F;
    const Update answer = engine.complete(request);
    const bool passes = target[draft] * kVocab >= 0.6;
    EXPECT_EQ(answer.usage.accepted_draft_tokens, passes ? 1 : 0);
    EXPECT_EQ(answer.choices.at(0).token_ids.at(0) == draft, passes);
  }
}

TEST(Bans, OfEveryTokenEndThatRequestAlone) {
  Rig engine(drafting_with(DrafterKind::Medusa, 7));
  const Request healthy = request_for({1, 2}, 20, 1);
  const Update alone = engine.complete(healthy);
  for (const int beams : {1, 2}) {
    Request doomed = healthy;
    doomed.sampling.no_repeat_ngram_size = 1;
    doomed.sampling.num_beams = beams;
    const RequestId doomed_id = engine.stepper().submit(doomed);
    expect_same_answer(engine.complete(healthy), alone);
    const Update& answer = engine.stepper().answer(doomed_id);
    ASSERT_TRUE(answer.last && answer.error);
    EXPECT_EQ(answer.error->code(), ErrorCode::InvalidArgument);
    EXPECT_EQ(answer.usage.completion_tokens, beams == 1 ? 5 : 0);
  }
}

}  // namespace
}  // namespace gorgon
