#include "tests/exactness/naive_sampler.h"

#include <Random123/philox.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>

namespace gorgon::naive {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();
constexpr double kRounding = 2e-5;

void ban_last_of(std::span<const TokenId> word, std::span<const TokenId> history,
                 std::vector<double>& logits) {
  const size_t lead = word.size() - 1;
  if (lead <= history.size() && std::ranges::equal(word.first(lead), history.last(lead)))
    logits[word.back()] = kImpossible;
}

void apply_penalties(const SamplingParams& params, std::span<const TokenId> history, size_t prompt_length,
                     std::vector<double>& logits) {
  std::map<TokenId, int> counts;
  for (size_t position = 0; position < history.size(); ++position) {
    counts[history[position]] += params.penalize_prompt || position >= prompt_length ? 1 : 0;
  }
  for (const auto& [token, count] : counts) {
    double& logit = logits[token];
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
    logit -=
        count * static_cast<double>(params.frequency_penalty) + (count > 0 ? params.presence_penalty : 0);
  }
}

void apply_bans(const SamplingParams& params, std::span<const TokenId> history, size_t prompt_length,
                std::vector<double>& logits) {
  if (history.size() < prompt_length + params.min_tokens) {
    for (const TokenId token : params.stop_token_ids) logits[token] = kImpossible;
  }
  // The spelling after a space ends with the same bytes, so it bans nothing more.
  for (const std::string& word : params.bad_words)
    ban_last_of(std::vector<TokenId>(word.begin(), word.end()), history, logits);
  const size_t size = params.no_repeat_ngram_size;
  for (size_t start = 0; size > 0 && start + size <= history.size(); ++start) {
    ban_last_of(history.subspan(start, size), history, logits);
  }
}

double current_top_p(const SamplingParams& params, std::span<const TokenId> output) {
  double top_p = params.top_p;
  if (params.top_p_decay == 1) return top_p;
  for (const TokenId token : output) {
    top_p = token == params.top_p_reset_id ? params.top_p
                                           : std::max<double>(top_p * params.top_p_decay, params.top_p_min);
  }
  return top_p;
}

Distribution filter(const SamplingParams& params, double top_p, std::vector<double> logits) {
  std::vector<TokenId> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](TokenId token) { return logits[token]; });
  const size_t top_k = params.temperature == 0 ? 1 : params.top_k;
  const std::vector<double> unfiltered = logits;
  for (size_t rank = top_k; top_k > 0 && rank < order.size(); ++rank) logits[order[rank]] = kImpossible;

  Distribution result;
  const std::vector<double> probabilities = softmax(logits);
  double likelier = 0;
  for (const TokenId token : order) {
    const double ratio = probabilities[token] / probabilities[order[0]];
    if ((top_p < 1 && likelier >= top_p) || ratio < params.min_p) logits[token] = kImpossible;
    result.is_borderline |= top_p < 1 && std::abs(likelier - top_p) < kRounding;
    result.is_borderline |= params.min_p > 0 && std::abs(ratio - params.min_p) < kRounding;
    likelier += probabilities[token];
  }
  const auto first_cut = std::ranges::find(order, kImpossible, [&](TokenId token) { return logits[token]; });
  if (first_cut != order.end())
    result.is_borderline |= unfiltered[first_cut[-1]] - unfiltered[*first_cut] < kRounding;
  result.probabilities = softmax(logits);
  return result;
}

}  // namespace

std::vector<double> softmax(std::span<const double> logits) {
  const double highest = std::ranges::max(logits);
  std::vector<double> weights;
  for (const double logit : logits) weights.push_back(std::exp(logit - highest));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

Distribution next_token_distribution(const SamplingParams& params, std::span<const TokenId> history,
                                     size_t prompt_length, std::span<const float> raw_logits) {
  std::vector<double> logits(raw_logits.begin(), raw_logits.end());
  for (const auto& [token, bias] : params.logit_bias) logits[token] += bias;
  apply_penalties(params, history, prompt_length, logits);
  apply_bans(params, history, prompt_length, logits);
  if (std::ranges::max(logits) == kImpossible) return {.probabilities = std::vector<double>(logits.size())};
  if (params.temperature > 0) {
    for (double& logit : logits) logit /= params.temperature;
  }
  return filter(params, current_top_p(params, history.subspan(prompt_length)), std::move(logits));
}

std::vector<double> noisy_scores(std::span<const double> probabilities, uint64_t seed, int choice,
                                 size_t position) {
  const philox4x32_key_t key{{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}};
  std::vector<double> scores;
  for (uint32_t token = 0; token < probabilities.size(); ++token) {
    const philox4x32_ctr_t counter{
        {token / 4, static_cast<uint32_t>(position), static_cast<uint32_t>(choice), 0}};
    const double uniform = 1 - (philox4x32_R(10, counter, key).v[token % 4] + 0.5) / 0x1p32;
    scores.push_back(std::log(probabilities[token]) - std::log(-std::log(uniform)));
  }
  return scores;
}

}  // namespace gorgon::naive
