#include "coordinator/scheduler/beam_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

namespace gorgon {

std::vector<BeamSearch::Continuation> BeamSearch::advance(
    std::span<const std::vector<TokenLogprob>> next_tokens) {
  const size_t width = prepared_.params.num_beams;
  const std::vector<Candidate> candidates = rank(next_tokens);
  ++length_;

  std::vector<Beam> live;
  std::vector<Continuation> continuations;
  for (size_t place = 0; place < candidates.size() && live.size() < width; ++place) {
    const Candidate& candidate = candidates[place];
    if (length_ < prepared_.max_tokens && !prepared_.is_end_token(candidate.next.token)) {
      live.push_back(extend(candidate, next_tokens[candidate.parent]));
      continuations.push_back({candidate.parent, candidate.next.token});
    } else if (place < width) {
      finish(extend(candidate, next_tokens[candidate.parent]));
    }
  }
  live_ = std::move(live);
  if (is_settled()) return {};
  return continuations;
}

std::vector<ChoiceUpdate> BeamSearch::choices() const {
  std::vector<ChoiceUpdate> choices(std::min<size_t>(prepared_.params.n, finished_.size()));
  for (size_t index = 0; index < choices.size(); ++index) {
    const auto& [beam, beam_score] = finished_[index];
    ChoiceUpdate& choice = choices[index];
    for (int link = beam.last_link; link >= 0; link = links_[link].before) {
      choice.token_ids.push_back(links_[link].token);
      if (prepared_.params.logprobs) choice.logprobs.push_back(links_[link].score);
    }
    std::ranges::reverse(choice.token_ids);
    std::ranges::reverse(choice.logprobs);
    choice.index = static_cast<int>(index);
    choice.finish_reason =
        prepared_.is_end_token(choice.token_ids.back()) ? FinishReason::Stop : FinishReason::Length;
    choice.cumulative_logprob = beam.logprob;
    choice.beam_score = beam_score;
  }
  return choices;
}

std::vector<BeamSearch::Candidate> BeamSearch::rank(
    std::span<const std::vector<TokenLogprob>> next_tokens) const {
  std::vector<Candidate> candidates;
  for (int parent = 0; parent < std::ssize(live_); ++parent) {
    const double start =
        live_[parent].logprob + static_cast<double>(prepared_.params.beam_diversity_rate) * parent;
    for (const TokenLogprob& next : next_tokens[parent])
      candidates.push_back({parent, next, start + next.logprob});
  }
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::merit);
  return candidates;
}

BeamSearch::Beam BeamSearch::extend(const Candidate& candidate, std::span<const TokenLogprob> alternatives) {
  const Beam& parent = live_[candidate.parent];
  const auto top =
      alternatives.first(std::min<size_t>(prepared_.params.logprobs.value_or(0), alternatives.size()));
  Link& link = links_.emplace_back();
  link.before = parent.last_link;
  link.token = candidate.next.token;
  link.score.logprob = candidate.next.logprob;
  link.score.top.assign(top.begin(), top.end());
  return {static_cast<int>(links_.size()) - 1, parent.logprob + candidate.next.logprob};
}

void BeamSearch::finish(Beam beam) {
  const Finished finished{beam, score(beam.logprob, length_)};
  finished_.insert(std::ranges::upper_bound(finished_, finished.score, std::greater{}, &Finished::score),
                   finished);
  if (std::ssize(finished_) > prepared_.params.num_beams) finished_.pop_back();
}

double BeamSearch::score(double logprob, int length) const {
  return logprob / std::pow(static_cast<double>(length), prepared_.params.length_penalty);
}

bool BeamSearch::is_settled() const {
  const SamplingParams& params = prepared_.params;
  if (live_.empty()) return true;
  if (std::ssize(finished_) < params.num_beams) return false;
  if (params.early_stopping == EarlyStopping::Always) return true;
  const bool length_may_help = params.early_stopping == EarlyStopping::Never && params.length_penalty > 0;
  const double best_logprob = std::ranges::max(live_, {}, &Beam::logprob).logprob;
  return score(best_logprob, length_may_help ? prepared_.max_tokens : length_) <= finished_.back().score;
}

}  // namespace gorgon
