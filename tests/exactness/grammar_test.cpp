#include <fmt/core.h>
#include <gmock/gmock.h>

#include <limits>
#include <set>

#include "coordinator/guidance/guide.h"
#include "tests/exactness/rig.h"

namespace gorgon {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Request constrained(const std::string& constraint, int max_tokens = 200) {
  Request request = request_for({5, 6, 7}, max_tokens, 1);
  request.sampling.structured_outputs = {constraint};
  return request;
}

RigOptions with_text(RigOptions options, int steps_in_flight) {
  options.vocab_size = 128;
  options.engine.end_tokens = {0};
  options.worker.steps_in_flight = steps_in_flight;
  return options;
}

// Asks until the answer takes no more than `steps`, since on a busy machine some masks come too late.
Update fewest_steps(Rig& rig, const Request& request, const Update& expected, int steps) {
  for (int tries = 1;; ++tries) {
    Update answer = rig.complete(request);
    expect_same_answer(answer, expected);
    if (answer.usage.steps <= steps || tries == 100) return answer;
  }
}

Guide guide_over_bytes(const std::string& source) {
  const Tokenizer tokenizer = Tokenizer::of_bytes();
  const grammar::Rule rule{grammar::Rule::Kind::Source, source};
  return {{rule, grammar::Vocabulary(tokenizer, 256)}, tokenizer, {0}, kNoToken, 256};
}

// So ambiguous that each byte costs the parser more than the last.
constexpr const char* kAmbiguous = R"({"grammar": "root ::= s \"!\"\ns ::= s s s | s s | [ab] [ab] | [ab]"})";

class Grammars : public testing::TestWithParam<int> {};

TEST_P(Grammars, ForcedTextIsDrafted) {
  Rig plain(with_text({}, GetParam()));
  Rig drafting(with_text(drafting_with(DrafterKind::Ngram), GetParam()));
  // No two of its letters come in a row twice, so no lookup can help.
  const Request request =
      constrained(R"({"regex": "[12]abcdefghijklmnopqrstuvwxyz[34]ZYXWVUTSRQPONMLKJIHGFEDCBA"})");
  const Update answer = drafting.complete(request);
  expect_same_answer(answer, plain.complete(request));
  EXPECT_EQ(answer.usage.completion_tokens, 55);
  EXPECT_LT(answer.usage.steps, 55);
}

TEST_P(Grammars, TextAfterAValueIsDraftedWithItsEnd) {
  Rig plain(with_text({}, GetParam()));
  Rig drafting(with_text(drafting_with(DrafterKind::Ngram), GetParam()));
  // The host sees that a comma may follow the digit, before any step has drawn either.
  const Request request =
      constrained(R"({"regex": "[12],abcdef[12],ghijkl[12],mnopqr[12],stuvwx[12],ABCDEF[12]"})");
  const Update answer = drafting.complete(request);
  expect_same_answer(answer, plain.complete(request));
  EXPECT_EQ(answer.usage.completion_tokens, 42);
  EXPECT_LE(answer.usage.steps, 12);
}

TEST_P(Grammars, AForcedOpeningIsVerifiedWithThePrompt) {
  Rig plain(with_text({}, GetParam()));
  Rig drafting(with_text(drafting_with(DrafterKind::Ngram), GetParam()));
  const Request request = constrained(R"({"regex": "abcdefghijk: [12]"})", 14);
  const Update expected = plain.complete(request);
  EXPECT_EQ(expected.usage.steps, 14);
  const Update answer = fewest_steps(drafting, request, expected, 1);
  EXPECT_EQ(answer.usage.steps, 1);
  EXPECT_EQ(answer.usage.accepted_draft_tokens, 0);
}

TEST_P(Grammars, AForcedRestWaitsForNoStepThatOverlaps) {
  Rig plain(with_text({}, GetParam()));
  Rig drafting(with_text(drafting_with(DrafterKind::Ngram), GetParam()));
  for (const char* constraint : {R"({"choice": ["a", "b"]})", R"({"choice": ["yes", "no"]})"}) {
    Request request = constrained(constraint);
    EXPECT_EQ(fewest_steps(drafting, request, plain.complete(request), 1).usage.steps == 1, GetParam() == 2);
    request.sampling.logprobs = 0;
    EXPECT_GE(drafting.complete(request).usage.steps, 2);
  }
}

TEST_P(Grammars, AForcedRestHeedsEveryOption) {
  Rig plain(with_text({}, GetParam()));
  Rig drafting(with_text(drafting_with(DrafterKind::Ngram), GetParam()));
  const std::function<void(SamplingParams&)> options[] = {
      [](auto& params) { params.max_tokens = 3; },
      [](auto& params) { params.min_tokens = 9; },
      [](auto& params) { params.n = 3; },
      [](auto& params) { params.logprobs = 2; },
      [](auto& params) { params.stop = {"yx"}; },
      [](auto& params) {
        params.stop_token_sequences = {{'y', 'x'}};
      },
      [](auto& params) { params.bad_words = {"z"}; },
      [](auto& params) { params.no_repeat_ngram_size = 2; },
      [](auto& params) {
        params.logit_bias = {{'z', -std::numeric_limits<float>::infinity()}};
      }};
  for (size_t index = 0; index < std::size(options); ++index) {
    SCOPED_TRACE(index);
    Request request = constrained(R"({"regex": "[12]xyxyz"})");
    options[index](request.sampling);
    expect_same_answer(drafting.complete(request), plain.complete(request));
  }
}

TEST_P(Grammars, ASlowOneChangesNoAnswer) {
  Request slow = constrained(kAmbiguous, 160);
  slow.sampling.min_tokens = 160;
  slow.sampling.bad_words = {"!"};
  Request free = request_for({1, 2}, 200, 1);
  free.sampling.ignore_eos = true;
  Rig plain(with_text({}, 1));
  Rig loaded(with_text(drafting_with(DrafterKind::Medusa), GetParam()));
  const RequestId slow_id = loaded.stepper().submit(slow);
  const RequestId free_id = loaded.stepper().submit(free);
  loaded.stepper().finish();
  EXPECT_THAT(loaded.stepper().answer(slow_id).choices.at(0).text, testing::MatchesRegex("[ab]{160}"));
  expect_same_answer(loaded.stepper().answer(slow_id), plain.complete(slow));
  expect_same_answer(loaded.stepper().answer(free_id), plain.complete(free));
}

INSTANTIATE_TEST_SUITE_P(StepsInFlight, Grammars, testing::Values(1, 2));

TEST(EndTokens, AnAnswerThatCanOnlyEndDoesSoAsThePromptsLastTurnDid) {
  RigOptions options = with_text({}, 1);
  options.engine.end_tokens = {0, 1};
  Rig rig(options);
  const auto ends_of = [&](Request request, const std::vector<TokenId>& prompt) {
    request.prompt = prompt;
    request.sampling.n = 16;
    request.sampling.temperature = 2;
    std::set<TokenId> ends;
    for (const ChoiceUpdate& choice : rig.complete(request).choices) ends.insert(choice.token_ids.back());
    return ends;
  };
  Request closed = constrained(R"({"choice": ["a"]})");
  EXPECT_THAT(ends_of(closed, {0, 5, 1, 6}), ElementsAre(1));
  EXPECT_THAT(ends_of(closed, {1, 5, 0, 6}), ElementsAre(0));
  EXPECT_THAT(ends_of(closed, {5, 6}), ElementsAre(0, 1));
  EXPECT_THAT(ends_of(constrained(R"({"regex": "a+"})"), {5, 1, 6}), ElementsAre(0, 1));
  closed.sampling.logit_bias = {{1, -std::numeric_limits<float>::infinity()}};
  EXPECT_THAT(ends_of(closed, {5, 1, 6}), ElementsAre(0));
}

TEST(Guide, PastItsDeadlineMakesOnlyTheRootsMask) {
  const auto masks_until = [](std::chrono::steady_clock::time_point deadline) {
    Guide guide = guide_over_bytes("root ::= [ab]+");
    guide.walk({.draft = {{'a', 0}, {'c', 0}, {'b', 1}}, .deadline = deadline});
    return guide.masks().node_masks;
  };
  EXPECT_THAT(masks_until(std::chrono::steady_clock::time_point::max()), ElementsAre(0, 1, kUnreachable, 2));
  EXPECT_THAT(masks_until({}), ElementsAre(0, kUnreachable, kUnreachable, kUnreachable));
}

TEST(Guide, FindsARestOnlyWhereNoChoiceIsLeft) {
  const auto rest_of = [](const char* source) {
    Guide guide = guide_over_bytes(source);
    guide.walk({.finds_rest = true, .deadline = std::chrono::steady_clock::time_point::max()});
    return guide.masks().forced_rest;
  };
  EXPECT_THAT(rest_of(R"(root ::= "ab")"), ElementsAre('a', 'b', 0));
  for (const char* source : {R"(root ::= "ab" [12])", R"(root ::= "ab" "c"?)", R"(root ::= [12] "ab")"})
    EXPECT_THAT(rest_of(source), testing::IsEmpty()) << source;
}

TEST(Guide, ForeseesTheKeyAfterAValueThatCannotEndYet) {
  for (const char* value : {R"("red" | "green")", R"([2-9] [0-9] "-" [A-C])", R"([a-z,]*)"}) {
    Guide guide = guide_over_bytes(fmt::format(R"(root ::= ({}) "\", key: " [12])", value));
    guide.walk({.finds_forced = true});
    const ForcedRun& run = guide.masks().forced_runs.at(1);
    EXPECT_EQ(std::string(run.tokens, run.tokens + run.length), "\", key: ") << value;
  }
}

TEST(GrammarCompiler, GivesUpAfterItsTimeLimitAndKeepsResults) {
  grammar::Compiler compiler(Tokenizer::of_bytes(), 256, 0.05);
  grammar::Rule endless{grammar::Rule::Kind::Source, "root ::= r0\nr9000 ::= [a-z]"};
  for (int rule = 0; rule < 9000; ++rule)
    endless.text += fmt::format("\nr{0} ::= r{1}? r{1}? [a-z]?", rule, rule + 1);
  const auto failed = compiler.compile(endless);
  EXPECT_THAT([&] { failed->grammar(); },
              testing::ThrowsMessage<RequestError>(HasSubstr("takes more than 0.05 s")));
  const auto first = compiler.compile(grammar::literal("a"));
  EXPECT_EQ(&first->grammar(), &compiler.compile(grammar::literal("a"))->grammar());
  EXPECT_NE(&first->grammar(), &compiler.compile(grammar::literal("b"))->grammar());
}

}  // namespace
}  // namespace gorgon
