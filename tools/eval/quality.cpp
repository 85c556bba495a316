#include "tools/eval/quality.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "tools/eval/perplexity.h"
#include "tools/eval/rouge.h"

namespace gorgon::eval {
namespace {

struct Result {
  PromptTokens prompt;
  Update answer;
  std::vector<std::string> outputs;
  double seconds = 0;
  Likelihood likelihood;  // Of the prompt and the first output together.
};

// Averages over samples, on the customary scale of 0 to 100.
class MeanRouge {
 public:
  void add(const std::string& output, const std::vector<std::string>& references) {
    scores_.push_back(score_rouge(output, references));
  }

  double mean(double Rouge::*measure) const {
    double sum = 0;
    for (const Rouge& score : scores_) sum += score.*measure;
    return 100 * sum / static_cast<double>(scores_.size());
  }

  void report_to(Report& report) const {
    report.add("rouge1", mean(&Rouge::rouge1))
        .add("rouge2", mean(&Rouge::rouge2))
        .add("rougeL", mean(&Rouge::rouge_l))
        .add("rougeLsum", mean(&Rouge::rouge_lsum));
  }

 private:
  std::vector<Rouge> scores_;
};

// What follows the input, and so survives when a long one is cut. examples/transformers_outputs.py has the
// same.
std::string instruction(const Sample& sample, bool chat) {
  if (!sample.question.empty()) return "\n\n" + sample.question + (chat ? "" : "\nAnswer:");
  if (sample.is_bare_article) return chat ? "\n\nSummarize the article above." : "\nTL;DR:";
  return {};
}

void generate(const Runner& runner, size_t index, Result& result) {
  const Sample& sample = runner.samples()[index];
  const RunOptions& options = runner.options();
  int limit = std::max(runner.subject().context_length - options.sampling.max_tokens.value_or(1), 1);
  if (options.max_input_length > 0) limit = std::min(limit, options.max_input_length);
  result.prompt = runner.prompt(sample.asked, instruction(sample, runner.uses_chat()), limit);

  const auto start = std::chrono::steady_clock::now();
  result.answer = complete(runner.subject().service, runner.request(index, result.prompt.tokens));
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  for (const ChoiceUpdate& choice : result.answer.choices) result.outputs.push_back(choice.text);
}

void score(const Runner& runner, Result& result) {
  std::vector<TokenId> tokens = result.prompt.tokens;
  const std::vector<TokenId>& output = result.answer.choices.at(0).token_ids;
  tokens.insert(tokens.end(), output.begin(), output.end());
  result.likelihood = score_tokens(runner.subject(), tokens);
}

Report latency_of(std::vector<double> seconds) {
  std::ranges::sort(seconds);
  const auto count = static_cast<double>(seconds.size());
  const auto percentile = [&](double share) {
    return seconds[static_cast<size_t>(std::ceil(share * count)) - 1];
  };
  Report report;
  report.add("mean", std::accumulate(seconds.begin(), seconds.end(), 0.0) / count)
      .add("p50", percentile(0.5))
      .add("p95", percentile(0.95))
      .add("max", seconds.back());
  return report;
}

Report comparison(const Runner& runner, const std::vector<Result>& results,
                  const std::vector<OtherAnswer>& others) {
  MeanRouge against_references;
  MeanRouge against_ours;
  int samples = 0;
  int identical = 0;
  double perplexity_sum = 0;
  for (const size_t sample : runner.succeeded()) {
    const OtherAnswer& other = others[sample];
    if (other.outputs.empty()) continue;
    ++samples;
    against_references.add(other.outputs[0], runner.samples()[sample].references);
    against_ours.add(other.outputs[0], {results[sample].outputs[0]});
    if (other.outputs[0] == results[sample].outputs[0]) ++identical;
    perplexity_sum += other.perplexity.value_or(NAN);
  }
  Report report;
  against_references.report_to(report);
  if (!std::isnan(perplexity_sum)) report.add("mean_perplexity", perplexity_sum / samples);
  report.add("identical", identical)
      .add("samples", samples)
      .add("rougeL_against_ours", against_ours.mean(&Rouge::rouge_l));
  return report;
}

std::string output_lines(const Runner& runner, const std::vector<Result>& results,
                         const std::vector<OtherAnswer>& others) {
  std::string lines;
  for (size_t sample = 0; sample < results.size(); ++sample) {
    const Result& result = results[sample];
    Report row;
    row.add("line", runner.samples()[sample].line);
    if (runner.failure(sample).empty()) {
      row.add("prompt", runner.subject().decoder.decode(result.prompt.tokens, SkipSpecial::No))
          .add("outputs", result.outputs)
          .add("token_ids", result.answer.choices[0].token_ids)
          .add("perplexity", result.likelihood.perplexity())
          .add("seconds", result.seconds);
    } else {
      row.add("error", runner.failure(sample));
    }
    row.add("references", runner.samples()[sample].references);
    if (!others.empty()) row.add("compared_outputs", others[sample].outputs);
    lines += row.json();
  }
  return lines;
}

}  // namespace

std::vector<OtherAnswer> read_other_answers(const std::filesystem::path& file,
                                            const std::vector<Sample>& samples) {
  const std::vector<Row> rows = read_rows(file, "outputs and, optionally, line and perplexity");
  if (rows.size() < samples.size()) {
    throw InputError(
        fmt::format("{}: has {} rows for {} samples", file.string(), rows.size(), samples.size()));
  }
  std::vector<OtherAnswer> answers;
  for (const Sample& sample : samples) {
    const JsonField row = rows[answers.size()].parse(file);
    if (row["line"] && row["line"].number() != sample.line) {
      row["line"].refuse(fmt::format("should be {}: was the file made from the same data?", sample.line));
    }
    OtherAnswer& answer = answers.emplace_back();
    for (const JsonField& output : row["outputs"].items()) answer.outputs.push_back(output.text());
    if (answer.outputs.empty() && !row["error"]) row["outputs"].refuse("is missing or empty");
    if (row["perplexity"]) answer.perplexity = row["perplexity"].number();
  }
  return answers;
}

QualityVerdict measure_quality(Runner& runner, const QualityOptions& options) {
  std::vector<Result> results(runner.samples().size());
  const double seconds =
      runner.for_each_sample("generating", [&](size_t sample) { generate(runner, sample, results[sample]); });
  // A pass of its own, as logits for every prompt token would spoil the timings.
  runner.for_each_sample("scoring", [&](size_t sample) { score(runner, results[sample]); });

  std::vector<MeanRouge> beams;
  std::vector<Likelihood> texts;
  std::vector<double> latencies;
  Totals totals;
  for (const size_t sample : runner.succeeded()) {
    const Result& result = results[sample];
    beams.resize(std::max(beams.size(), result.outputs.size()));
    for (size_t beam = 0; beam < result.outputs.size(); ++beam) {
      beams[beam].add(result.outputs[beam], runner.samples()[sample].references);
    }
    texts.push_back(result.likelihood);
    latencies.push_back(result.seconds);
    totals += {.samples = 1, .truncated = result.prompt.was_cut ? 1 : 0};
    totals.add(result.answer.usage);
  }

  Verdict verdict;
  Report& report = verdict.report;
  beams[0].report_to(report);
  const double rouge1 = beams[0].mean(&Rouge::rouge1);
  if (options.rouge1_threshold && rouge1 <= *options.rouge1_threshold) {
    verdict.misses.push_back(
        fmt::format("rouge1 is {:.3f}, not above {}", rouge1, *options.rouge1_threshold));
  }
  check_perplexity(verdict, report_perplexity(report, texts), options.perplexity_threshold);
  report.add("samples", totals.samples)
      .add("truncated", totals.truncated)
      .add("prompt_tokens", totals.prompt_tokens)
      .add("completion_tokens", totals.completion_tokens)
      .add("tokens_per_step", totals.tokens_per_step())
      .add("tokens_per_second", static_cast<double>(totals.completion_tokens) / seconds)
      .add("latency_seconds", latency_of(latencies));
  if (beams.size() > 1) {
    std::vector<Report> rows(beams.size());
    for (size_t beam = 0; beam < beams.size(); ++beam) beams[beam].report_to(rows[beam]);
    report.add("per_beam", rows);
  }
  if (!options.others.empty()) report.add("compare", comparison(runner, results, options.others));
  runner.report_failures(verdict, options.rouge1_threshold || options.perplexity_threshold);
  return {std::move(verdict), output_lines(runner, results, options.others)};
}

}  // namespace gorgon::eval
