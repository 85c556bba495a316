#include <gtest/gtest.h>

#include "coordinator/text/utf8.h"
#include "tests/coordinator/fake_runner.h"
#include "tests/coordinator/fixtures.h"
#include "tests/harness/stepper.h"

namespace gorgon {
namespace {

// A model of bytes that recites a text, with runs of the longest kind or with none.
class Reciting : public testing::TestWithParam<int> {
 protected:
  Reciting() {
    runner_.luck = 100;
    runner_.script = [this](std::span<const TokenId> history) {
      return history.size() < text_.size() ? static_cast<unsigned char>(text_[history.size()]) : kNoToken;
    };
    request_.prompt = std::string("1, 2, 3,");
    request_.sampling.max_tokens = 18;
  }

  // The text of each step.
  std::vector<std::string> stream() {
    std::vector<std::string> pieces;
    const RequestId id = stepper_.submit(request_);
    for (size_t seen = 0; stepper_.step(); seen += pieces.back().size()) {
      pieces.push_back(stepper_.answer(id).choices.at(0).text.substr(seen));
    }
    answer_ = stepper_.answer(id);
    return pieces;
  }

  const ChoiceUpdate& choice() {
    stream();
    EXPECT_TRUE(answer_.last && !answer_.error);
    return answer_.choices.at(0);
  }

  // Two choices, of which the first recites `text_` and the second only dots.
  void ask_for_two() {
    request_.sampling.n = 2;
    request_.sampling.temperature = 1;
    runner_.script = [recite = runner_.script, prompt = std::get<std::string>(request_.prompt).size(),
                      started = 0](std::span<const TokenId> history) mutable {
      const bool is_second = history.size() == prompt ? started++ > 0 : history.back() == '.';
      return is_second ? TokenId{'.'} : recite(history);
    };
  }

  std::string text_ = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14";
  Request request_;
  Update answer_;

 private:
  Tokenizer tokenizer_ = Tokenizer::of_bytes();
  FakeRunner runner_{roomy_limits(GetParam())};
  Stepper stepper_{runner_, {.model_name = {}, .end_tokens = {}, .fixed_tree = true}, &tokenizer_};
};

TEST_P(Reciting, TheEarlierOfTwoStopsCutsTextTokensAndScores) {
  request_.sampling.stop = {"6", "5"};
  request_.sampling.logprobs = 0;
  const ChoiceUpdate cut = choice();
  EXPECT_EQ(cut.text, " 4, ");
  EXPECT_EQ(cut.token_ids, (std::vector<TokenId>{' ', '4', ',', ' ', '5'}));
  EXPECT_EQ(cut.logprobs.size(), 5);
  EXPECT_EQ(cut.finish_reason, FinishReason::Stop);
  EXPECT_EQ(answer_.usage.completion_tokens, 5);
}

TEST_P(Reciting, NoPartOfAStopIsEverSent) {
  request_.sampling.stop = {"5, 6, 7, 8", "4, 5, 7"};
  EXPECT_EQ(choice().text, " 4, ");
}

TEST_P(Reciting, OfTwoStopsThatEndTogetherTheLongerCuts) {
  request_.sampling.stop = {"6", "5, 6"};
  EXPECT_EQ(choice().text, " 4, ");
}

TEST_P(Reciting, TextThatWasHeldBackComesAtTheEnd) {
  request_.sampling.stop = {"9, 10"};
  EXPECT_EQ(choice().text, " 4, 5, 6, 7, 8, 9,");
  EXPECT_EQ(answer_.choices[0].finish_reason, FinishReason::Length);
}

TEST_P(Reciting, AStopOnTheLastTokenIsAStop) {
  request_.sampling.stop = {"9,"};
  EXPECT_EQ(choice().finish_reason, FinishReason::Stop);
}

TEST_P(Reciting, StopsIgnoreThePromptAndWaitForMinTokens) {
  request_.sampling.stop = {"3, 4", ","};
  request_.sampling.min_tokens = 3;
  EXPECT_EQ(choice().text, " 4, 5");
}

TEST_P(Reciting, AFailureBeyondAStopIsNotReported) {
  text_ = "1, 2, 3, 4";
  request_.sampling.stop = {"4"};
  EXPECT_EQ(choice().text, " ");
}

TEST_P(Reciting, AFailureBeyondAStopSparesTheOtherChoices) {
  text_ = "1, 2, 3, 4";
  request_.sampling.stop = {"4"};
  ask_for_two();
  EXPECT_EQ(choice().text, " ");
  EXPECT_EQ(answer_.choices.at(1).text, std::string(18, '.'));
}

TEST_P(Reciting, AFailureOfOneChoiceEndsTheRequest) {
  text_ = "1, 2, 3, 4";
  ask_for_two();
  stream();
  EXPECT_TRUE(answer_.last && answer_.error);
}

TEST_P(Reciting, EveryPieceIsWholeUtf8) {
  text_ = "1, 2, 3,龘🦙龘龍🦙";
  request_.sampling.stop = {"龘龍"};
  for (const std::string& piece : stream()) EXPECT_EQ(utf8::valid_length(piece), piece.size());
  EXPECT_EQ(answer_.choices.at(0).text, "龘🦙");
}

INSTANTIATE_TEST_SUITE_P(TreeRows, Reciting, testing::Values(1, 8));

}  // namespace
}  // namespace gorgon
