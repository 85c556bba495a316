#include "tools/eval/perplexity.h"

#include <fmt/core.h>

#include <algorithm>

namespace gorgon::eval {

Likelihood score_tokens(const Subject& subject, std::span<const TokenId> tokens) {
  if (tokens.size() < 2) throw RequestError(ErrorCode::InvalidArgument, "a text needs 2 tokens to be scored");
  const size_t window = std::max(subject.context_length - 1, 2);  // A request must make one token.
  Likelihood likelihood;
  for (size_t start = 0; start + 1 < tokens.size(); start += window - 1) {
    const auto part = tokens.subspan(start, std::min(window, tokens.size() - start));
    Request request{std::vector(part.begin(), part.end()), {}, false};
    request.sampling.temperature = 0;
    request.sampling.max_tokens = 1;
    request.sampling.prompt_logprobs = 0;
    const Update answer = complete(subject.service, std::move(request));
    for (const TokenScore& score : answer.prompt_logprobs) likelihood.logprob += score.logprob;
    likelihood.tokens += std::ssize(answer.prompt_logprobs);
  }
  return likelihood;
}

double report_perplexity(Report& report, const std::vector<Likelihood>& texts) {
  Likelihood whole;
  double sum = 0;
  for (const Likelihood& text : texts) {
    whole.logprob += text.logprob;
    whole.tokens += text.tokens;
    sum += text.perplexity();
  }
  report.add("perplexity", whole.perplexity())
      .add("mean_perplexity", sum / static_cast<double>(texts.size()))
      .add("scored_tokens", whole.tokens);
  return whole.perplexity();
}

void check_perplexity(Verdict& verdict, double perplexity, std::optional<double> threshold) {
  if (!threshold || perplexity < *threshold) return;
  verdict.misses.push_back(fmt::format("perplexity is {:.3f}, not below {}", perplexity, *threshold));
}

Verdict measure_perplexity(Runner& runner, std::optional<double> threshold) {
  struct Result {
    Likelihood likelihood;
    bool was_cut = false;
  };
  std::vector<Result> results(runner.samples().size());
  const double seconds = runner.for_each_sample("scoring", [&](size_t sample) {
    std::vector<TokenId> tokens = runner.prompt(runner.samples()[sample].asked, "", 0).tokens;
    const int limit = runner.options().max_input_length;
    results[sample].was_cut = limit > 0 && std::ssize(tokens) > limit;
    if (results[sample].was_cut) tokens.resize(limit);
    results[sample].likelihood = score_tokens(runner.subject(), tokens);
  });

  std::vector<Likelihood> texts;
  int64_t tokens = 0;
  for (const size_t sample : runner.succeeded())
    tokens += texts.emplace_back(results[sample].likelihood).tokens;
  Verdict verdict;
  check_perplexity(verdict, report_perplexity(verdict.report, texts), threshold);
  verdict.report.add("tokens_per_second", static_cast<double>(tokens) / seconds)
      .add("samples", std::ssize(texts))
      .add("truncated", std::ranges::count(results, true, &Result::was_cut));
  runner.report_failures(verdict, threshold.has_value());
  return verdict;
}

}  // namespace gorgon::eval
