#pragma once

#include <utility>

namespace gorgon {

// Tells a steady load, where new prompts replace the sequences that end, from a batch that fills once
// and then drains.
class Turnover {
 public:
  void observe_step(int sequences, bool has_prompts) {
    vacated_ |= sequences < std::exchange(sequences_, sequences);
    const bool refills = has_prompts && std::exchange(vacated_, false);
    refill_share_ += ((refills ? 1 : 0) - refill_share_) / kRememberedSteps;
  }

  bool is_steady() const { return refill_share_ > kSteadyShare; }

 private:
  static constexpr double kRememberedSteps = 256;
  static constexpr double kSteadyShare = 0.03;

  int sequences_ = 0;
  bool vacated_ = false;
  double refill_share_ = 0;
};

}  // namespace gorgon
