#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "tools/eval/speculation.h"

namespace gorgon::eval {
namespace {

Totals converse(const Runner& runner, size_t sample, bool all_turns) {
  Totals totals{.samples = 1};
  const PromptRow& first = runner.samples()[sample].asked;
  PromptRow asked{first.prompt, first.raw};
  for (size_t turn = 0;; ++turn) {
    const PromptTokens prompt = runner.prompt(asked, "", runner.options().max_input_length);
    const Update answer = complete(runner.subject().service, runner.request(sample, prompt.tokens));
    totals.add(answer.usage);
    if (prompt.was_cut) totals.truncated = 1;
    if (!all_turns || turn == first.later_turns.size()) return totals;
    if (turn == 0) asked.prompt = Chat{{"user", std::get<std::string>(first.prompt)}};
    Chat& chat = std::get<Chat>(asked.prompt);
    const std::string text(runner.subject().decoder.without_leading_space(answer.choices.at(0).text));
    chat.push_back({"assistant", text});
    chat.push_back({"user", first.later_turns[turn]});
  }
}

struct Round {
  int accepted = 0;
  std::vector<TokenId> tokens;  // The greedy token, the accepted drafts, and at least one more.
};

// The first step gives one token, and the second its accepted drafts and one more. Updates may come merged,
// so this looks for the longest answer that takes two steps.
Round draft_once(Service& service, const std::vector<TokenId>& context, int depth) {
  Request request{context, {}};
  request.sampling.temperature = 0;
  request.sampling.ignore_eos = true;
  Round round;
  for (; round.accepted < depth; ++round.accepted) {
    request.sampling.max_tokens = round.accepted + 3;
    const Update answer = complete(service, request);
    round.tokens = answer.choices.at(0).token_ids;
    if (std::ssize(round.tokens) != request.sampling.max_tokens) {
      throw RequestError(ErrorCode::InvalidArgument, "the context ends before --osl tokens");
    }
    if (answer.usage.steps > 2) break;
  }
  return round;
}

// ModelOpt does not draft from the token that corrects a mismatch, nor count it, so its rounds start at
// other positions than our steps. Each round is therefore replayed with requests of its own.
double modelopt_ar(const Runner& runner, size_t sample, int depth) {
  std::vector<TokenId> context =
      runner.prompt(runner.samples()[sample].asked, "", runner.options().max_input_length).tokens;
  int score = 0;
  int rounds = 0;
  for (int left = runner.options().sampling.max_tokens.value(); left > 0; ++rounds) {
    const auto [accepted, tokens] = draft_once(runner.subject().service, context, depth);
    const int appended = std::min(accepted == depth ? 1 + accepted : 2 + accepted, left);
    score += std::min(1 + accepted, left);
    context.insert(context.end(), tokens.begin(), tokens.begin() + appended);
    left -= appended;
  }
  return static_cast<double>(score) / rounds;
}

struct Group {
  Totals totals;
  double ar_sum = 0;

  double ar() const { return ar_sum / totals.samples; }
};

}  // namespace

Verdict measure_acceptance(Runner& runner, const AcceptanceOptions& options) {
  std::vector<Group> results(runner.samples().size());
  const double seconds = runner.for_each_sample("answering", [&](size_t sample) {
    results[sample].totals = converse(runner, sample, options.all_turns);
  });
  const bool with_ar = options.chain_depth.has_value();
  if (options.chain_depth) {
    runner.for_each_sample("ModelOpt's AR", [&, depth = *options.chain_depth](size_t sample) {
      results[sample].ar_sum = modelopt_ar(runner, sample, depth);
    });
  }

  Group whole;
  std::map<std::string, Group> categories;
  for (const size_t sample : runner.succeeded()) {
    const std::string& category = runner.samples()[sample].category;
    for (Group* group : {&whole, &categories[category.empty() ? "none" : category]}) {
      group->totals += results[sample].totals;
      group->ar_sum += results[sample].ar_sum;
    }
  }

  Verdict verdict;
  Report& report = verdict.report;
  report.add("tokens_per_step", whole.totals.tokens_per_step());
  if (with_ar) report.add("modelopt_ar", whole.ar());
  report.add("completion_tokens", whole.totals.completion_tokens)
      .add("steps", whole.totals.steps)
      .add("tokens_per_second", static_cast<double>(whole.totals.completion_tokens) / seconds)
      .add("samples", whole.totals.samples)
      .add("truncated", whole.totals.truncated);
  runner.report_failures(verdict, options.ar_lower_bound.has_value());
  if (options.per_category) {
    Report tokens_per_step;
    Report ar;
    for (const auto& [name, group] : categories) {
      tokens_per_step.add(name, group.totals.tokens_per_step());
      ar.add(name, group.ar());
    }
    report.add("per_category", tokens_per_step);
    if (with_ar) report.add("modelopt_ar_per_category", ar);
  }
  const double gated = with_ar ? whole.ar() : whole.totals.tokens_per_step();
  if (options.ar_lower_bound && gated < *options.ar_lower_bound) {
    verdict.misses.push_back(fmt::format("{} is {:.3f}, below --ar-lower-bound {}",
                                         with_ar ? "modelopt_ar" : "tokens_per_step", gated,
                                         *options.ar_lower_bound));
  }
  return verdict;
}

}  // namespace gorgon::eval
