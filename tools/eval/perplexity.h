#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "tools/eval/runner.h"

namespace gorgon::eval {

// How likely the model finds a text.
struct Likelihood {
  double logprob = 0;
  int64_t tokens = 0;  // Those that were scored: all but the first.

  double perplexity() const { return std::exp(-logprob / static_cast<double>(tokens)); }
};

// A text that is longer than the context is scored in windows, each starting at the last one's last token.
Likelihood score_tokens(const Subject& subject, std::span<const TokenId> tokens);

// Adds `perplexity` over all tokens, `mean_perplexity` over the texts and `scored_tokens`. Returns the first.
double report_perplexity(Report& report, const std::vector<Likelihood>& texts);

void check_perplexity(Verdict& verdict, double perplexity, std::optional<double> threshold);

Verdict measure_perplexity(Runner& runner, std::optional<double> threshold);

}  // namespace gorgon::eval
