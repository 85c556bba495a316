#include <gmock/gmock.h>

#include <functional>
#include <limits>

#include "coordinator/request/prepared_request.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "tests/coordinator/fixtures.h"

namespace gorgon {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using Params = SamplingParams;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

class Validation : public testing::Test {
 protected:
  std::string refusal(Request request) {
    try {
      prepare_request(std::move(request), engine_);
    } catch (const RequestError& error) {
      EXPECT_EQ(error.code(), ErrorCode::InvalidArgument);
      return error.what();
    }
    return "accepted";
  }

  std::string refusal(const std::function<void(Params&)>& change) {
    Request request = counting_request(4, 8);
    change(request.sampling);
    return refusal(request);
  }

  template <class Field, class Value>
  void expect_refused(const char* name, Field Params::*field, std::initializer_list<Value> values) {
    for (const Value& value : values)
      EXPECT_THAT(refusal([&](Params& params) { params.*field = value; }), HasSubstr(name));
  }

  std::string refusal_of_prompt(Prompt prompt) {
    return refusal(Request{.prompt = std::move(prompt), .sampling = {}});
  }

  Tokenizer tokenizer_ = Tokenizer::of_bytes();
  EngineInfo engine_{
      .options = {}, .limits = roomy_limits(), .context_length = 100, .tokenizer = &tokenizer_};
};

TEST_F(Validation, NamesEachValueOutOfRange) {
  expect_refused("max_tokens", &Params::max_tokens, {-1, 0});
  expect_refused("min_tokens", &Params::min_tokens, {-1, 9});
  expect_refused("temperature", &Params::temperature, {-0.1F, kNan, kInfinity});
  expect_refused("top_k", &Params::top_k, {-2});
  expect_refused("top_p", &Params::top_p, {-0.1F, 1.1F, kNan});
  expect_refused("min_p", &Params::min_p, {-0.1F, 1.1F, kNan});
  expect_refused("top_p_decay", &Params::top_p_decay, {0.0F, 1.1F, kNan});
  expect_refused("top_p_min", &Params::top_p_min, {0.0F, 1.1F, kNan});
  expect_refused("top_p_reset_id", &Params::top_p_reset_id, {-2, 256});
  expect_refused("n must be from 1 to 1024", &Params::n, {0, 1025});
  expect_refused("repetition_penalty", &Params::repetition_penalty, {0.0F, 1e-38F, kNan, kInfinity});
  expect_refused("presence_penalty", &Params::presence_penalty, {-2.1F, 2.1F, kNan});
  expect_refused("frequency_penalty", &Params::frequency_penalty, {-2.1F, 2.1F, kNan});
  expect_refused("no_repeat_ngram_size", &Params::no_repeat_ngram_size, {-1, 257});
  expect_refused("logprobs", &Params::logprobs, {-1, 65});
  expect_refused("prompt_logprobs", &Params::prompt_logprobs, {-1, 65});
  expect_refused("num_beams", &Params::num_beams, {0, 33});
  expect_refused("length_penalty", &Params::length_penalty, {kNan, 2.0F});
  expect_refused("beam_diversity_rate", &Params::beam_diversity_rate, {kNan, 1.0F});
  expect_refused("early_stopping", &Params::early_stopping, {EarlyStopping::Never});
  expect_refused("normalize_logprobs", &Params::normalize_logprobs, {true});
  expect_refused("add_special_tokens", &Params::add_special_tokens, {true});
  expect_refused("draft_acceptance_threshold", &Params::draft_acceptance_threshold, {0.0F, 0.5F, kNan});
}

TEST_F(Validation, TheBoundsThemselvesAreAccepted) {
  EXPECT_EQ(refusal([](Params& params) { params.repetition_penalty = 0.01F; }), "accepted");
  EXPECT_EQ(refusal([](Params& params) { params.no_repeat_ngram_size = 256; }), "accepted");
}

TEST_F(Validation, TheFloorAndResetOfADecayNeedOne) {
  expect_refused("top_p_min needs top_p_decay", &Params::top_p_min, {0.1F});
  expect_refused("top_p_reset_id needs top_p_decay", &Params::top_p_reset_id, {5});
  const auto decay = [](Params& params) {
    params.top_p_decay = 0.9F;
    params.top_p_min = 0.1F;
    params.top_p_reset_id = 5;
  };
  EXPECT_EQ(refusal(decay), "accepted");
}

TEST_F(Validation, NamesEachBadList) {
  using Strings = std::vector<std::string>;
  using Tokens = std::vector<TokenId>;
  expect_refused<std::vector<TokenBias>, std::vector<TokenBias>>(
      "logit_bias", &Params::logit_bias, {{{256, 1}}, {{1, kNan}}, {{1, 101}}, {{1, 1}, {1, 2}}});
  expect_refused("stop", &Params::stop, {Strings{"\x80"}, Strings(65, "a"), Strings{std::string(1025, 'a')}});
  expect_refused("bad_words", &Params::bad_words, {Strings(257, "a"), Strings{std::string(1024, 'a')}});
  expect_refused("stop_token_ids", &Params::stop_token_ids,
                 {Tokens{-1}, std::get<Tokens>(counting_request(65, 1).prompt)});
  expect_refused("draft_token_ids", &Params::draft_token_ids, {Tokens{256}});
  for (const std::vector<float>& logits : {std::vector(255, 0.0F), std::vector(256, kNan),
                                           std::vector(256, kInfinity), std::vector(256, -kInfinity)}) {
    const auto draft = [&](Params& params) {
      params.draft_token_ids = {1};
      params.draft_logits = logits;
    };
    EXPECT_THAT(refusal(draft), HasSubstr("draft_logits"));
  }
}

TEST_F(Validation, NamesWhatBeamsCannotHonour) {
  const std::pair<const char*, std::function<void(Params&)>> conflicts[] = {
      {"n must", [](Params& params) { params.n = 3; }},
      {"temperature", [](Params& params) { params.temperature = 0.5F; }},
      {"top_k", [](Params& params) { params.top_k = 5; }},
      {"top_p", [](Params& params) { params.top_p = 0.5F; }},
      {"stop", [](Params& params) { params.stop = {"a"}; }},
      {"acceptance", [](Params& params) { params.acceptance = Acceptance::Typical; }},
      {"draft_token_ids", [](Params& params) { params.draft_token_ids = {1}; }}};
  for (const auto& [field, change] : conflicts) {
    Request request = counting_request(4, 8);
    request.sampling.num_beams = 2;
    change(request.sampling);
    EXPECT_THAT(refusal(request), AllOf(HasSubstr(field), HasSubstr("num_beams")));
  }
}

TEST_F(Validation, NamesTheLimitOfABadPrompt) {
  EXPECT_THAT(refusal_of_prompt(""), HasSubstr("prompt is empty"));
  EXPECT_THAT(refusal_of_prompt(std::vector<TokenId>()), HasSubstr("prompt is empty"));
  EXPECT_THAT(refusal_of_prompt(Chat()), HasSubstr("chat is empty"));
  EXPECT_THAT(refusal_of_prompt(Chat{{"user", "Hello"}}), HasSubstr("--chat-template"));
  EXPECT_THAT(refusal_of_prompt(std::vector{1, 256}), AllOf(HasSubstr("prompt_token_ids"), HasSubstr("255")));
  EXPECT_EQ(refusal_of_prompt(std::string(99, 'a')), "accepted");
  for (const size_t length : {100, 5 << 20}) {
    EXPECT_THAT(refusal_of_prompt(std::string(length, 'a')), HasSubstr("context length of 100"));
  }
}

TEST_F(Validation, NamesTheFieldThatABadTextCameIn) {
  EXPECT_EQ(refusal_of_prompt("abc\xFF"), "prompt is not UTF-8 at byte 3");
  EXPECT_EQ(refusal_of_prompt(Chat{{"user", "a\xFF"}}), "a chat message's content is not UTF-8 at byte 1");
  engine_.limits.vocab_size = 100;
  EXPECT_EQ(refusal_of_prompt("z"), "prompt, once tokenized, has the token id 122; ids must be from 0 to 99");
}

TEST_F(Validation, WithoutATokenizerOnlyTokenIdsWork) {
  engine_.tokenizer = nullptr;
  EXPECT_EQ(refusal_of_prompt(std::vector{1}), "accepted");
  EXPECT_THAT(refusal_of_prompt("Hello"), HasSubstr("tokenizer"));
  expect_refused("stop needs a tokenizer", &Params::stop, {std::vector<std::string>{"a"}});
  expect_refused("bad_words needs a tokenizer", &Params::bad_words, {std::vector<std::string>{"a"}});
}

}  // namespace
}  // namespace gorgon
