#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "tests/coordinator/fake_runner.h"
#include "tests/coordinator/fixtures.h"
#include "tests/harness/dice.h"
#include "tests/harness/stepper.h"

namespace gorgon {
namespace {

constexpr int kVocab = 24;
constexpr TokenId kEnd = 0;

StepLimits random_limits(Dice& dice) {
  StepLimits limits{.vocab_size = kVocab,
                    .max_seq_len = dice.between(20, 120),
                    .slot_count = dice.between(1, 9),
                    .page_count = dice.pick({2, 3, 5, 8, 13, 24, 100}),
                    .max_rows = dice.pick({7, 33, 64, 200}),
                    .max_sampled_rows = dice.pick({64, 200}),
                    .steps_in_flight = dice.between(1, 2),
                    .node_chances = falling_chances(dice.pick({1, 2, 11, 64}))};
  if (dice.one_in(3)) {
    limits.window.sinks = dice.pick({0, 4, 17});
    limits.window.size = limits.window.sinks + dice.between(8, 40);
  }
  return limits;
}

std::vector<TokenId> true_output(const Request& request, int choice, int context) {
  const SamplingParams& params = request.sampling;
  std::vector<TokenId> tokens = std::get<std::vector<TokenId>>(request.prompt);
  const int prompt_length = static_cast<int>(tokens.size());
  const SamplerSettings sampler{
      .seed = params.seed.value(), .choice_index = choice, .temperature = params.temperature};
  while (std::ssize(tokens) < std::min(context, prompt_length + params.max_tokens.value_or(context))) {
    tokens.push_back(fake_next_token(tokens, sampler, kVocab));
    if (tokens.back() == kEnd && !params.ignore_eos) break;
  }
  return {tokens.begin() + prompt_length, tokens.end()};
}

void add_drafts(Request& request, int context, Dice& dice) {
  SamplingParams& params = request.sampling;
  params.draft_token_ids = true_output(request, 0, context);
  params.draft_token_ids.resize(dice.between(1, 40), 1);
  if (dice.one_in(2))
    params.draft_token_ids[dice.between(0, static_cast<int>(params.draft_token_ids.size()) - 1)] = 2;
  if (dice.one_in(2)) return;
  const size_t prompt_length = std::get<std::vector<TokenId>>(request.prompt).size();
  for (size_t row = 0; row < params.draft_token_ids.size(); ++row) {
    params.draft_logits.insert(params.draft_logits.end(), kVocab, static_cast<float>(prompt_length + row));
  }
}

Request random_request(Dice& dice, const std::vector<TokenId>& common, int context) {
  std::vector<TokenId> prompt = dice.tokens(dice.between(1, context - 1), kVocab);
  if (!dice.one_in(3))
    std::copy_n(common.begin(), dice.between(1, static_cast<int>(prompt.size())), prompt.begin());
  Request request;
  request.prompt = prompt;
  request.speculate = !dice.one_in(5);
  SamplingParams& params = request.sampling;
  request.caller.call = CallId{static_cast<uint64_t>(dice.between(0, 2))};
  if (dice.one_in(6)) params.priority = dice.between(-1, 1);
  if (dice.one_in(6)) params.cache_salt = "salt";
  params.seed = dice.between(0, 3);
  params.ignore_eos = dice.one_in(2);
  if (!dice.one_in(4)) params.max_tokens = dice.between(1, 50);
  if (dice.one_in(4)) params.logprobs = 0;
  if (dice.one_in(4)) params.prompt_logprobs = 0;
  switch (dice.between(0, 5)) {
    case 0:
      params.n = dice.between(2, 6);
      break;
    case 1:
      params.num_beams = dice.between(2, 4);
      params.n = dice.between(1, params.num_beams);
      params.max_tokens = std::min(dice.between(1, 20), context - static_cast<int>(prompt.size()));
      break;
    case 2:
      add_drafts(request, context, dice);
      break;
    default:
      break;
  }
  return request;
}

void expect_scores(std::vector<TokenId> history, std::span<const TokenId> tokens,
                   const std::vector<TokenScore>& scores) {
  ASSERT_EQ(scores.size(), tokens.size());
  for (size_t index = 0; index < tokens.size(); ++index) {
    ASSERT_EQ(scores[index].logprob, fake_logprob(history, tokens[index]));
    history.push_back(tokens[index]);
  }
}

void expect_right(const Request& request, const Update& answer, const EngineInfo& engine) {
  const SamplingParams& params = request.sampling;
  const auto& prompt = std::get<std::vector<TokenId>>(request.prompt);
  ASSERT_TRUE(answer.last && !answer.error);
  ASSERT_EQ(std::ssize(answer.choices), params.n);
  if (params.prompt_logprobs)
    expect_scores({prompt[0]}, std::span(prompt).subspan(1), answer.prompt_logprobs);

  Update unhindered;
  if (params.num_beams > 1) {
    StepLimits limits = roomy_limits();
    limits.vocab_size = kVocab;
    FakeRunner runner(limits);
    runner.checks_reads = false;
    unhindered = Stepper(runner, engine.options).complete(request);
  }
  for (const ChoiceUpdate& choice : answer.choices) {
    EXPECT_EQ(choice.token_ids, params.num_beams > 1
                                    ? unhindered.choices.at(choice.index).token_ids
                                    : true_output(request, choice.index, engine.context_length));
    if (params.logprobs) expect_scores(prompt, choice.token_ids, choice.logprobs);
  }
  const std::vector<TokenId>& tokens = answer.choices[0].token_ids;
  EXPECT_EQ(answer.usage.accepted_draft_tokens,
            std::ranges::mismatch(tokens, params.draft_token_ids).in1 - tokens.begin());
}

struct Coverage {
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  int64_t accepted_tokens = 0;
};

void simulate(uint64_t seed, Coverage& coverage) {
  Dice dice(seed);
  FakeRunner runner(random_limits(dice), seed);
  runner.luck = dice.pick({0.0, 1.0, 20.0});
  Stepper stepper(runner, {.model_name = {},
                           .end_tokens = {kEnd},
                           .prefix_cache = !dice.one_in(4),
                           .fixed_tree = dice.one_in(2)});
  const int context = stepper.info().context_length;
  const std::vector<TokenId> common = dice.tokens(context, kVocab);

  std::map<RequestId, Request> requests;
  for (int count = 0; count < 16; ++count) {
    const Request request = random_request(dice, common, context);
    const RequestId id = stepper.submit(request);
    requests.emplace(id, request);
    for (int steps = dice.pick({0, 0, 1, 3, 12}); steps > 0; --steps) stepper.step();
    if (dice.one_in(8)) {
      const RequestId victim{static_cast<uint64_t>(dice.between(1, count + 1))};
      stepper.scheduler().cancel(victim);
      requests.erase(victim);
    }
    if (dice.one_in(20)) stepper.scheduler().clear_prefix_cache();
  }
  for (int steps = 0; stepper.step(); ++steps) ASSERT_LT(steps, 20000) << "The requests do not end";
  stepper.finish();

  for (const auto& [id, request] : requests) {
    expect_right(request, stepper.answer(id), stepper.info());
    coverage.cached_tokens += stepper.answer(id).usage.cached_tokens;
  }
  coverage.preemptions += stepper.scheduler().stats().preemptions;
  coverage.accepted_tokens += stepper.scheduler().stats().speculation.accepted_tokens;
}

TEST(Simulation, EveryRequestGetsItsOwnTokensUnderAnyLoad) {
  const uint64_t first = first_seed();
  Coverage coverage;
  for (uint64_t seed = first; seed < first + 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    simulate(seed, coverage);
  }
  EXPECT_GT(coverage.preemptions, 100);
  EXPECT_GT(coverage.cached_tokens, 1000);
  EXPECT_GT(coverage.accepted_tokens, 1000);
}

}  // namespace
}  // namespace gorgon
