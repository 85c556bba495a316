#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "tests/exactness/naive_sampler.h"
#include "tests/exactness/rig.h"

namespace gorgon {
namespace {

constexpr int kVocab = 6;
constexpr int kLength = 3;
constexpr int kDraws = 4000;
constexpr double kOneInAThousand = 3.09;  // Standard deviations.

using Tokens = std::vector<TokenId>;

// The joint distribution of whole answers, and how often each was drawn.
class Distribution : public testing::Test {
 protected:
  Distribution() {
    options_.worker.max_draft_len = 15;
    request_.sampling.top_k = kVocab - 1;
    request_.sampling.repetition_penalty = 1.3F;
    Rig model(options_);
    add_answers(model, prompt_of(request_), 1);
  }

  void record(const Update& answer) {
    for (const ChoiceUpdate& choice : answer.choices) ++counts_[whole_sequence(request_, choice)];
  }

  // Drafts come from a proposal that is far from the target, and differs by position.
  int draw_with_caller_logits(std::optional<float> threshold) {
    const std::vector<double> first{2, 1, 0, 0, -1, 1};
    const std::vector<double> second{-1, 0, 2, 0, 1, 0};
    Rig engine(options_);
    std::mt19937 random(7);
    std::vector<RequestId> ids;
    for (int draw = 0; draw < kDraws; ++draw) {
      Request request = request_;
      SamplingParams& params = request.sampling;
      params.seed = draw;
      params.draft_acceptance_threshold = threshold;
      for (const std::vector<double>& logits : {first, second}) {
        const std::vector<double> chances = naive::softmax(logits);
        params.draft_token_ids.push_back(
            std::discrete_distribution<TokenId>(chances.begin(), chances.end())(random));
        params.draft_logits.insert(params.draft_logits.end(), logits.begin(), logits.end());
      }
      ids.push_back(engine.stepper().submit(request));
    }
    engine.stepper().finish();
    int accepted = 0;
    for (const RequestId id : ids) {
      record(engine.stepper().answer(id));
      accepted += engine.stepper().answer(id).usage.accepted_draft_tokens;
    }
    return accepted;
  }

  // Pearson's chi-square, with rare answers pooled, as a normal deviate (Wilson and Hilferty).
  double deviation() {
    for (const auto& [answer, count] : counts_) EXPECT_TRUE(chances_.contains(answer));
    std::map<Tokens, std::pair<double, double>> cells;
    for (const auto& [answer, chance] : chances_) {
      auto& [expected, observed] = cells[chance * kDraws >= 5 ? answer : Tokens()];
      expected += chance * kDraws;
      observed += counts_[answer];
    }
    double statistic = 0;
    for (const auto& [answer, cell] : cells) statistic += std::pow(cell.second - cell.first, 2) / cell.first;
    const double freedom = static_cast<double>(cells.size()) - 1;
    EXPECT_GT(freedom, 50);
    const double variance = 2 / (9 * freedom);
    return (std::cbrt(statistic / freedom) - 1 + variance) / std::sqrt(variance);
  }

  RigOptions options_ = drafting_with(DrafterKind::Medusa, kVocab);
  Request request_ = request_for({1, 2}, kLength, 1.2F);

 private:
  void add_answers(Rig& model, const Tokens& history, double chance) {
    const size_t prompt_length = prompt_of(request_).size();
    if (history.size() == prompt_length + kLength) {
      chances_[history] = chance;
      return;
    }
    const naive::Distribution next = naive::next_token_distribution(request_.sampling, history, prompt_length,
                                                                    model.logits_after(history).back());
    for (TokenId token = 0; token < kVocab; ++token) {
      Tokens longer = history;
      longer.push_back(token);
      if (next.probabilities[token] > 0) add_answers(model, longer, chance * next.probabilities[token]);
    }
  }

  std::map<Tokens, double> chances_;
  std::map<Tokens, int> counts_;
};

TEST_F(Distribution, HoldsWithTheTreeOn) {
  Rig engine(options_);
  request_.sampling.n = 100;
  for (int seed = 0; seed < kDraws / request_.sampling.n; ++seed) {
    request_.sampling.seed = seed;
    record(engine.complete(request_));
  }
  EXPECT_GT(engine.stats().speculation.accepted_tokens, kDraws / 2);
  EXPECT_LT(deviation(), kOneInAThousand);
}

TEST_F(Distribution, HoldsWithTheCallersLogits) {
  EXPECT_GT(draw_with_caller_logits(std::nullopt), kDraws / 4);
  EXPECT_LT(deviation(), kOneInAThousand);
}

// Shows that the statistic can tell a lossy rule from a lossless one.
TEST_F(Distribution, IsBentByAThreshold) {
  draw_with_caller_logits(0.3F);
  EXPECT_GT(deviation(), 3 * kOneInAThousand);
}

}  // namespace
}  // namespace gorgon
