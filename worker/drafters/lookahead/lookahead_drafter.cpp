#include "worker/drafters/lookahead/lookahead_drafter.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/errors.h"
#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

// Of those that are equally near, the one with the most nodes.
LookaheadShape nearest_fitting(LookaheadShape wanted, int most_nodes) {
  const auto distance = [&](LookaheadShape shape) {
    return std::pair(std::abs(int64_t{shape.window} - wanted.window) +
                         std::abs(int64_t{shape.ngram} - wanted.ngram) +
                         std::abs(int64_t{shape.guesses} - wanted.guesses),
                     -shape.nodes());
  };
  LookaheadShape best{1, 2, 1};
  for (int ngram = 2; ngram <= kMaxStepTokens; ++ngram) {
    for (int window = 1; window <= kMaxStepTokens; ++window) {
      for (LookaheadShape shape{window, ngram, 1}; shape.fits(most_nodes); ++shape.guesses) {
        if (distance(shape) < distance(best)) best = shape;
      }
    }
  }
  return best;
}

LookaheadShape choose_shape(const DrafterSetup& setup) {
  const int most_nodes = setup.max_drafts() + 1;
  const LookaheadShape wanted = setup.options.lookahead.value_or(LookaheadShape());
  const LookaheadShape nearest = nearest_fitting(wanted, most_nodes);
  if (!setup.options.lookahead || nearest == wanted) return nearest;
  throw InputError(fmt::format(
      "--lookahead {},{},{} does not fit the tree, which needs N from 2 to {}, W + N at most {}, and "
      "(W + G)(N - 1) at most {}; the nearest that fits is {},{},{}",
      wanted.window, wanted.ngram, wanted.guesses, kMaxStepTokens, kMaxStepTokens + 2, most_nodes,
      nearest.window, nearest.ngram, nearest.guesses));
}

class LookaheadDrafter : public Drafter {
 public:
  explicit LookaheadDrafter(const DrafterSetup& setup)
      : backend_(&setup.workspace.backend()),
        shape_(choose_shape(setup)),
        states_(setup.workspace.array<LookaheadState>(setup.limits.slot_count)) {}

  // Only a first guess: the scheduler goes by what is really accepted.
  std::vector<float> node_chances() const override {
    std::vector<float> chances{1};
    for (int guess = 0; guess < shape_.guesses; ++guess) {
      float chance = 1 / static_cast<float>(guess + 1);
      for (int level = 0; level < shape_.levels(); ++level)
        chances.push_back(chance *= AdvanceLookahead::kGuessGoesOn);
    }
    std::ranges::sort(chances, std::greater{});
    chances.resize(shape_.nodes(), AdvanceLookahead::kWindowChance);
    return chances;
  }

  void propose(const DraftContext& context) override {
    backend_->run({AdvanceLookahead{.table = context.table,
                                    .segments = context.segments,
                                    .verdicts = context.verdicts,
                                    .outcomes = context.outcomes,
                                    .segment_count = context.segment_count,
                                    .shape = shape_,
                                    .states = states_,
                                    .node_limit = std::min(context.nodes, shape_.nodes())}});
  }

 private:
  Backend* backend_;
  LookaheadShape shape_;
  LookaheadState* states_;
};

}  // namespace

std::unique_ptr<Drafter> make_lookahead_drafter(const DrafterSetup& setup) {
  return std::make_unique<LookaheadDrafter>(setup);
}

}  // namespace gorgon
