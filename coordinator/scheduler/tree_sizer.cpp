#include "coordinator/scheduler/tree_sizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

namespace gorgon {
namespace {

// A disturbance only ever slows a step, so of several timings the least counts.
constexpr size_t kSamples = 3;
constexpr size_t kRecentSamples = 6;
constexpr double kSurprise = 1.15;    // A cost that is off by more is replaced, and checked again soon.
constexpr int kMaxTrialSteps = 16;    // Prompts may keep a trial from being timed.
constexpr double kTimeShare = 0.005;  // Trials may lose this share of the running time,
constexpr double kGainShare = 0.2;    // this share of what speculation has saved,
constexpr double kHopeShare = 0.6;    // and this share of what they are predicted to save.
constexpr double kDraftCost = 0.1;    // Until it is measured, drafting costs this much of a plain step,
constexpr double kDraftRows = 0.5;    // and this many rows for each sequence.
constexpr double kMargin = 1.04;      // By how much drafts must beat plain decoding.
constexpr double kHopeless = 0.8;     // Of the best rate.
constexpr int kMaxLeap = 3;           // How many sizes past the nearest known one a trial may go.
constexpr int64_t kFirstPatience = 16;
constexpr int64_t kMaxPatience = 2048;

// A batch that drains waits for its unluckiest sequence, so each doubling takes this off the drafts' worth.
constexpr double kStragglerDiscount = 0.03;

// Few sizes, because each needs CUDA graphs of its own.
std::vector<int> tree_sizes(int whole) {
  std::vector<int> sizes;
  for (int rows = 1; rows < whole; rows *= 2) sizes.push_back(rows);
  sizes.push_back(whole);
  return sizes;
}

int level(int count) { return count == 0 ? 0 : 1 + static_cast<int>(std::bit_width(unsigned(count) - 1)); }

std::pair<int, int> key_of(DecodeBatch batch) { return {level(batch.others), level(batch.speculating)}; }

}  // namespace

int TreeSizer::Load::known_up_to(int option) const {
  while (!options[option].cost) --option;
  return option;
}

void TreeSizer::Load::order_costs() {
  double least = std::numeric_limits<double>::max();
  for (auto option = options.rbegin(); option != options.rend(); ++option) {
    if (!option->cost) continue;
    option->cost = std::min(*option->cost, least);
    if (option->measured) least = *option->cost;
  }
}

TreeSizer::TreeSizer(const StepLimits& limits, bool fixed)
    : fixed_(fixed),
      row_limit_(std::min(limits.max_rows, limits.max_sampled_rows)),
      sizes_(tree_sizes(std::min(static_cast<int>(limits.node_chances.size()), row_limit_))),
      acceptance_(sizes_, limits.node_chances),
      row_seconds_(std::numeric_limits<double>::max()) {}

int TreeSizer::choose(DecodeBatch batch, int row_budget) const {
  if (fixed_ || sizes_.size() == 1) return sizes_.back();
  batch.speculating = std::max(batch.speculating, 1);  // A prompt may end in this step.
  const LoadKey key = key_of(batch);
  const auto known = loads_.find(key);
  int option = known != loads_.end() ? known->second.best : estimate_load(batch).best;
  if (trial_ && key == current_) option = trial_->option;
  const int fitting = largest_fitting(batch, row_budget);
  if (option <= fitting) return sizes_[option];
  // A smaller tree may not earn the cost of drafting.
  const Load load = known != loads_.end() ? known->second : estimate_load(batch);
  const std::vector<double> tokens = worth(batch);
  const std::optional<double> cost = load.options[fitting].cost;
  return !cost || tokens[fitting] / *cost > tokens[0] / predict_cost(load, 0) ? sizes_[fitting] : 1;
}

void TreeSizer::observe_tree(int rows, std::span<const int32_t> accepted_nodes) {
  if (!fixed_) acceptance_.observe(rows, accepted_nodes);
}

void TreeSizer::observe_step(const StepShape& shape, int total_rows, double seconds, bool recorded) {
  if (fixed_ || sizes_.size() == 1) return;
  row_seconds_ = std::min(row_seconds_, seconds / total_rows);
  const DecodeBatch batch = shape.batch;
  if (batch.speculating == 0) return;

  turnover_.observe_step(batch.speculating + batch.others, shape.has_chains);
  const LoadKey key = key_of(batch);
  if (!loads_.contains(key)) loads_.emplace(key, estimate_load(batch));
  if (std::exchange(current_, key) != key) {
    recent_units_.clear();
    unit_ = 0;
    trial_.reset();
  }
  Load& load = loads_.at(key);
  load.batch = batch;
  ++load.steps;
  if (shape.has_chains) load.latest_prompt = load.steps;

  const int option = static_cast<int>(std::ranges::find(sizes_, shape.tree_rows) - sizes_.begin());
  const bool verified = option > 0 && shape.trees * 4 >= batch.speculating * 3;
  const bool timed = !recorded && !shape.has_chains && (option == 0 || verified);
  if (option == 0) acceptance_.age();
  const std::vector<double> tokens = worth(batch);
  load.credit += kTimeShare;
  const double predicted = unit_ > 0 ? predict_cost(load, option) : 0;
  if (recorded) {
    const double delay = std::max(seconds - predicted * unit_, 0.0);
    recording_seconds_ = recording_seconds_ > 0 ? std::midpoint(recording_seconds_, delay) : delay;
  }
  // Prompts hide what the trees beside them cost.
  if (unit_ > 0)
    settle_account(load, tokens, option, verified, shape.has_chains ? predicted : seconds / unit_);

  if (trial_) {
    follow_trial(load, tokens,
                 timed && option == trial_->option ? std::optional(seconds / unit_) : std::nullopt);
  } else if (timed && option == load.best) {
    if (recent_units_.size() == kRecentSamples) recent_units_.erase(recent_units_.begin());
    recent_units_.push_back(seconds / predict_cost(load, option));
    if (recent_units_.size() < kSamples) return;
    unit_ = std::ranges::min(recent_units_);
    load.least_unit = load.least_unit > 0 ? std::min(load.least_unit, unit_) : unit_;
    pick_best(load, tokens);
    if (load.best == option) consider_trial(load, tokens);
  }
}

// Borrows from the nearest known load. Extra rows are taken to cost no less in a smaller batch, and
// more in proportion in a larger one.
TreeSizer::Load TreeSizer::estimate_load(DecodeBatch batch) const {
  Load load{.batch = batch, .options = std::vector<Option>(sizes_.size())};
  load.options[0].cost = 1;
  load.options[0].next_trial = kFirstPatience;

  const LoadKey key = key_of(batch);
  const Load* nearest = nullptr;
  int least_distance = std::numeric_limits<int>::max();
  for (const auto& [other_key, other] : loads_) {
    const int distance = std::abs(other_key.first - key.first) + std::abs(other_key.second - key.second);
    if (distance > least_distance) continue;
    least_distance = distance;
    nearest = &other;
  }
  if (nearest == nullptr) return load;

  const double scale = std::max(1.0, static_cast<double>(batch.speculating) / nearest->batch.speculating);
  for (size_t option = 1; option < sizes_.size(); ++option) {
    const std::optional<double> cost = nearest->options[option].cost;
    if (!cost) continue;
    // A guess that keeps drafts off must not also keep them from being tried.
    const double guess = 1 + std::max(*cost / predict_cost(*nearest, 0) - 1, 0.0) * scale;
    const bool wins = worth(batch)[option] / guess > worth(batch)[0];
    if (wins) load.options[option].cost = guess;
  }
  pick_best(load, worth(batch));
  return load;
}

int TreeSizer::largest_fitting(DecodeBatch batch, int row_budget) const {
  const int rows = std::max((row_budget - batch.others) / batch.speculating, 1);
  return static_cast<int>(std::ranges::upper_bound(sizes_, rows) - sizes_.begin()) - 1;
}

// Tokens per step for each option, less the margin and the discount that make close calls go to plain
// decoding.
std::vector<double> TreeSizer::worth(DecodeBatch batch) const {
  const double discount = turnover_.is_steady() ? 0 : kStragglerDiscount;
  const double share = std::max(1 - discount * std::log2(batch.speculating), 0.5);
  std::vector<double> tokens = acceptance_.accepted_drafts();
  for (double& count : tokens) count = batch.others + batch.speculating * (1 + share * count);
  tokens[0] *= kMargin;
  return tokens;
}

// Without a measurement, goes on from the nearest smaller option that has one.
double TreeSizer::predict_cost(const Load& load, int option) const {
  const int known = load.known_up_to(option);
  const double cost = load.options[known].cost.value();
  if (known == option) return cost;

  const auto rows_of = [&](int index) {
    return load.batch.others + load.batch.speculating * (sizes_[index] + (index > 0 ? kDraftRows : 0));
  };
  // A rounded roofline: few rows hide behind the reading of the weights, and many cost row_seconds_ each.
  // Both times are the best ever seen, or a slow spell would make rows look cheap.
  const double row_cost = row_seconds_ / load.least_unit;
  const double added = row_cost * std::sqrt(std::pow(rows_of(option), 2) - std::pow(rows_of(known), 2));
  const double roofline = std::hypot(cost, added);
  if (known == 0) return roofline + kDraftCost * cost;

  // Short prompts overstate a row's cost, which the sizes that were tried then correct.
  const int lower = load.known_up_to(known - 1);
  const double slope = (cost - load.options[lower].cost.value()) / (rows_of(known) - rows_of(lower));
  return std::min(roofline, cost + std::max(slope, row_cost / 8) * (rows_of(option) - rows_of(known)));
}

void TreeSizer::settle_account(Load& load, std::span<const double> tokens, int option, bool verified,
                               double cost) const {
  // What this step's tokens would have cost with another option.
  const auto cost_with = [&](int other) {
    return tokens[verified ? option : 0] / tokens[other] * predict_cost(load, other);
  };
  if (option == load.best) {
    load.credit += kGainShare * std::max(cost_with(0) - cost_with(option), 0.0);
  } else {
    load.credit -= std::max(cost - cost_with(load.best), 0.0);
  }
}

// What a trial is expected to lose; negative if it should pay for itself.
double TreeSizer::trial_price(const Load& load, std::span<const double> tokens, int option) const {
  const double loss_per_step =
      predict_cost(load, option) - tokens[option] / tokens[load.best] * predict_cost(load, load.best);
  // One graph now, and one for each smaller batch as the sequences end at different times.
  const int graphs = load.options[option].measured ? 0 : level(load.batch.speculating);
  // A load that new prompts have kept up will probably last as long again.
  const auto plain_steps_left =
      static_cast<double>(std::max<int64_t>(load.batch.tokens_left, load.latest_prompt));
  const double steps_left = plain_steps_left * tokens[0] / tokens[option];
  return graphs * recording_seconds_ / unit_ +
         loss_per_step * (loss_per_step > 0 ? kSamples : kHopeShare * steps_left);
}

void TreeSizer::pick_best(Load& load, std::span<const double> tokens) const {
  const auto rate = [&](int option) { return tokens[option] / predict_cost(load, option); };
  load.best = 0;
  for (int option = 1; option <= largest_fitting(load.batch, row_limit_); ++option) {
    if (load.options[option].cost && rate(option) > rate(load.best)) load.best = option;
  }
}

void TreeSizer::consider_trial(const Load& load, std::span<const double> tokens) {
  const double best_rate = tokens[load.best] / predict_cost(load, load.best);
  // Plain decoding may have been timed in a slow spell, which would flatter the tree that replaced it.
  if (load.unconfirmed && load.best > 0) {
    trial_ = Trial{.option = 0, .steps = 0, .costs = {}};
    return;
  }
  double challenger_rate = 0;
  for (int option = 0; option <= largest_fitting(load.batch, row_limit_); ++option) {
    if (option == load.best || load.options[option].next_trial > load.steps) continue;
    if (option > load.known_up_to(option) + kMaxLeap) continue;
    const double rate = tokens[option] / predict_cost(load, option);
    const bool always_matters = option == 0 || std::abs(option - load.best) == 1;
    if (rate <= challenger_rate || (rate < kHopeless * best_rate && !always_matters)) continue;
    if (trial_price(load, tokens, option) > load.credit) continue;
    challenger_rate = rate;
    trial_ = Trial{.option = option, .steps = 0, .costs = {}};
  }
}

void TreeSizer::follow_trial(Load& load, std::span<const double> tokens, std::optional<double> cost) {
  Trial& trial = trial_.value();
  if (cost) trial.costs.push_back(*cost);
  const double best_rate = tokens[load.best] / predict_cost(load, load.best);
  // One slow step condemns a tree only if that was expected.
  const double gained = tokens[trial.option];
  const bool is_long_shot = trial.option > 0 && gained / predict_cost(load, trial.option) < best_rate;
  const bool lost = is_long_shot && cost && gained / *cost < kHopeless * best_rate;
  if (!lost && trial.costs.size() < kSamples && ++trial.steps < kMaxTrialSteps) return;

  Option& option = load.options[trial.option];
  if (!trial.costs.empty()) {
    const double measured = std::ranges::min(trial.costs);
    const double believed = option.cost.value_or(measured);
    const bool surprises = std::max(measured / believed, believed / measured) > kSurprise;
    if (surprises) option.patience = 0;
    option.cost = option.measured && !surprises ? std::midpoint(believed, measured) : measured;
    option.measured = true;
  }
  load.options[load.best].measured = true;
  load.order_costs();
  const bool was_plain = load.best == 0;
  option.patience = std::clamp(2 * option.patience, kFirstPatience, kMaxPatience);
  option.next_trial = load.steps + option.patience;
  pick_best(load, tokens);
  load.unconfirmed = trial.option > 0 && (load.unconfirmed || (was_plain && load.best > 0));
  recent_units_.clear();
  trial_.reset();
}

}  // namespace gorgon
