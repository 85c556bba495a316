#include "coordinator/scheduler/beam_search.h"

#include <gtest/gtest.h>

// Transformers has no diversity rate. tests/exactness compares everything else with it.
namespace gorgon {
namespace {

using Round = std::vector<std::vector<TokenLogprob>>;

std::vector<ChoiceUpdate> search(float diversity_rate) {
  PreparedRequest prepared;
  prepared.max_tokens = 2;
  prepared.params.num_beams = prepared.params.n = 2;
  prepared.params.beam_diversity_rate = diversity_rate;
  BeamSearch beams(prepared);
  EXPECT_EQ(beams.advance(Round{{{10, -1}, {20, -2}}}).size(), 2);
  EXPECT_TRUE(beams.advance(Round{{{11, -1}, {12, -1.5}}, {{21, -1}, {22, -4}}}).empty());
  return beams.choices();
}

TEST(BeamSearch, DiversityChangesTheRankingButNoScore) {
  EXPECT_EQ(search(0).at(1).token_ids, (std::vector{10, 12}));
  EXPECT_EQ(search(0.4F).at(1).token_ids, (std::vector{10, 12}));

  const std::vector<ChoiceUpdate> diverse = search(2);
  EXPECT_EQ(diverse.at(0).token_ids, (std::vector{10, 11}));
  EXPECT_EQ(diverse.at(1).token_ids, (std::vector{20, 21}));
  EXPECT_EQ(diverse.at(1).cumulative_logprob, -3);
  EXPECT_EQ(diverse.at(1).beam_score, -1.5);
}

}  // namespace
}  // namespace gorgon
