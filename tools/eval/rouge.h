#pragma once

#include <span>
#include <string>
#include <string_view>

namespace gorgon::eval {

// F-measures from 0 to 1, as Google's rouge-score computes them without stemming.
struct Rouge {
  double rouge1 = 0;
  double rouge2 = 0;
  double rouge_l = 0;
  double rouge_lsum = 0;  // Takes each line for a sentence.
};

// Each measure is the best over the references.
Rouge score_rouge(std::string_view prediction, std::span<const std::string> references);

}  // namespace gorgon::eval
