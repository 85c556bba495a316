#pragma once

#include <Random123/philox.h>

#include <cmath>

#include "core/step.h"
#include "kernels/shared/selection.h"

namespace gorgon {

// Randomness as a pure function of (seed, choice, position, token). That is why a draw cannot
// depend on the tree, the batch or the rank that makes it.
class Noise {
 public:
  GORGON_SHARED Noise(const SamplerSettings& sampler, int position)
      : key_{{static_cast<uint32_t>(sampler.seed), static_cast<uint32_t>(sampler.seed >> 32)}},
        choice_(sampler.choice_index),
        position_(position) {}

  // One more number in (0, 1), independent of the tokens' noise.
  GORGON_SHARED float uniform() const {
    return (static_cast<float>(bits(0, kCoin).v[0] >> 9) + 0.5F) * 0x1p-23F;
  }

  // This thread's best of score_of(token) + Gumbel noise over `tokens`, which start at a multiple of 4.
  // The best over a whole vocabulary is a draw from softmax(score).
  template <class Team, class ScoreOf>
  GORGON_SHARED Candidate draw(const Team& team, Range tokens, ScoreOf score_of) const {
    Candidate best = Candidate::none();
    for (TokenId first = tokens.begin + 4 * team.thread(); first < tokens.end; first += 4 * team.size()) {
      float scores[4];
      float highest = kBanned;
      for (int i = 0; i < 4; ++i) {
        scores[i] = first + i < tokens.end ? score_of(first + i) : kBanned;
        highest = Max{}(highest, scores[i]);
      }
      if (highest + kLargestGumbel <= best.score) continue;
      const philox4x32_ctr_t random = bits(first / 4, kGumbel);
      for (int i = 0; i < 4; ++i) {
        const float small = (static_cast<float>(random.v[i]) + 0.5F) * 0x1.fffffep-33F;
        if (scores[i] + gumbel_bound(small) <= best.score) continue;
        best = Best{}(best, {scores[i] - logf(-log1pf(-small)), first + i});
      }
    }
    return best;
  }

 private:
  static constexpr uint32_t kGumbel = 0;
  static constexpr uint32_t kCoin = 1;
  static constexpr float kLargestGumbel = 23.5F;

  // -log(-log(1 - x)) is below -log(x), which the exponent alone bounds. Most tokens need no logarithm.
  static GORGON_SHARED float gumbel_bound(float small) {
    return static_cast<float>(128 - static_cast<int>(std::bit_cast<uint32_t>(small) >> 23)) * 0.6932F;
  }

  GORGON_SHARED philox4x32_ctr_t bits(uint32_t index, uint32_t stream) const {
    return philox4x32_R(10, philox4x32_ctr_t{{index, position_, choice_, stream}}, key_);
  }

  philox4x32_key_t key_;
  uint32_t choice_;
  uint32_t position_;
};

}  // namespace gorgon
