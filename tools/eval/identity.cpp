#include <fmt/core.h>

#include <algorithm>
#include <random>

#include "tools/eval/speculation.h"

namespace gorgon::eval {
namespace {

constexpr int kWarmUpTokens = 16;

struct Comparison {
  Update answer;
  bool was_cut = false;
};

struct Pass {
  std::vector<Comparison> results;  // By sample.
  double seconds = 0;
};

// A salt that nothing in the prefix cache has. Clearing the cache would harm a server's other clients.
std::string new_salt() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

Pass run_pass(Runner& runner, bool speculate) {
  Service& service = runner.subject().service;
  Pass pass{std::vector<Comparison>(runner.samples().size())};
  std::string salt = new_salt();
  const auto request_for = [&](size_t sample) {
    const PromptTokens prompt =
        runner.prompt(runner.samples()[sample].asked, "", runner.options().max_input_length);
    pass.results[sample].was_cut = prompt.was_cut;
    Request request = runner.request(sample, prompt.tokens);
    request.speculate = speculate;
    request.sampling.cache_salt = salt;
    return request;
  };

  // One-off work, such as capturing CUDA graphs, would otherwise count against whichever pass met it.
  runner.for_each_sample("warming up", [&](size_t sample) {
    if (sample >= static_cast<size_t>(runner.options().concurrency)) return;
    Request request = request_for(sample);
    // Staggered, so that the batch shrinks through every size.
    const int length = kWarmUpTokens + static_cast<int>(sample);
    request.sampling.max_tokens = std::min(request.sampling.max_tokens.value_or(length), length);
    request.sampling.min_tokens = 0;
    complete(service, std::move(request));
  });
  salt = new_salt();

  pass.seconds = runner.for_each_sample(speculate ? "speculation on" : "speculation off", [&](size_t sample) {
    pass.results[sample].answer = complete(service, request_for(sample));
  });
  return pass;
}

// The position of the first token that differs, in the first choice that has one.
std::optional<int> first_difference(const Update& a, const Update& b) {
  for (size_t choice = 0; choice < a.choices.size(); ++choice) {
    const std::vector<TokenId>& ours = a.choices[choice].token_ids;
    const std::vector<TokenId>& theirs = b.choices.at(choice).token_ids;
    if (ours != theirs) return std::ranges::mismatch(ours, theirs).in1 - ours.begin();
  }
  return std::nullopt;
}

}  // namespace

Verdict measure_identity(Runner& runner, bool require_identical) {
  const Pass off = run_pass(runner, false);
  const Pass on = run_pass(runner, true);

  const std::vector<size_t> compared = runner.succeeded();
  Totals off_totals;
  Totals on_totals;
  std::vector<Report> differences;
  for (const size_t sample : compared) {
    off_totals.add(off.results[sample].answer.usage);
    on_totals.add(on.results[sample].answer.usage);
    if (const auto position = first_difference(off.results[sample].answer, on.results[sample].answer)) {
      differences.emplace_back().add("line", runner.samples()[sample].line).add("token", *position);
    }
  }
  const double off_rate = static_cast<double>(off_totals.completion_tokens) / off.seconds;
  const double on_rate = static_cast<double>(on_totals.completion_tokens) / on.seconds;

  Verdict verdict;
  verdict.report.add("identical", std::ssize(compared) - std::ssize(differences))
      .add("total", std::ssize(runner.samples()))
      .add("speedup", on_rate / off_rate)
      .add("tokens_per_second_off", off_rate)
      .add("tokens_per_second_on", on_rate)
      .add("tokens_per_step", on_totals.tokens_per_step())
      .add("completion_tokens", on_totals.completion_tokens)
      .add("concurrency", runner.options().concurrency)
      .add("truncated", std::ranges::count(on.results, true, &Comparison::was_cut))
      .add("differences", differences);
  runner.report_failures(verdict, require_identical);
  if (require_identical && !differences.empty()) {
    verdict.misses.push_back(fmt::format("{} of {} outputs differ", differences.size(), compared.size()));
  }
  return verdict;
}

}  // namespace gorgon::eval
