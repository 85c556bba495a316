#pragma once

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "coordinator/scheduler/acceptance_estimate.h"
#include "coordinator/scheduler/turnover.h"
#include "core/step.h"

namespace gorgon {

// The sequences that are decoding in a step.
struct DecodeBatch {
  int speculating = 0;
  int others = 0;
  int tokens_left = 0;  // A guess at how many more each speculating one will generate.
};

struct StepShape {
  DecodeBatch batch;
  int tree_rows = 1;  // Above 1, the step drafts.
  int trees = 0;      // How many sequences had a draft, and verified that many rows.
  bool has_chains = false;
};

// Picks the tree size that gives the most tokens per second, from measured step times and acceptance.
// It starts with plain decoding. It tries another size if that should pay before the load ends, or once
// a small share of the running time covers the expected loss.
class TreeSizer {
 public:
  TreeSizer(const StepLimits& limits, bool fixed);

  bool is_fixed() const { return fixed_; }

  // Rows for each speculating sequence; 1 also means that nothing is drafted.
  // Unless the tree is fixed, the whole batch then fits `row_budget`, or the answer is 1.
  int choose(DecodeBatch batch, int row_budget) const;

  void observe_tree(int rows, std::span<const int32_t> accepted_nodes);
  void observe_step(const StepShape& shape, int total_rows, double seconds, bool recorded);

 private:
  struct Option {
    std::optional<double> cost;  // Of a step, in its load's unit.
    bool measured = false;       // Else the cost came from another load.
    int64_t next_trial = 0;      // In steps of its load.
    int64_t patience = 0;
  };

  // What is known about batches of about one size. Costs are kept as ratios, because those hold
  // while contexts grow and the machine's speed drifts.
  struct Load {
    DecodeBatch batch;
    std::vector<Option> options;  // By index into sizes_.
    int best = 0;
    bool unconfirmed = false;  // Drafts have won a trial, and plain decoding has not had one since.
    int64_t steps = 0;
    int64_t latest_prompt = 0;  // In those steps.
    double least_unit = 0;      // The least that unit_ has been for this load.
    double credit = 0;          // What trials may still lose, in units.

    int known_up_to(int option) const;  // The largest option with a cost; plain decoding always has one.
    void order_costs();  // A size that seemed dearer than a larger one was timed in a slow spell.
  };

  using LoadKey = std::pair<int, int>;

  struct Trial {
    int option = 0;
    int steps = 0;
    std::vector<double> costs;
  };

  Load estimate_load(DecodeBatch batch) const;
  int largest_fitting(DecodeBatch batch, int row_budget) const;
  std::vector<double> worth(DecodeBatch batch) const;
  double predict_cost(const Load& load, int option) const;
  void settle_account(Load& load, std::span<const double> tokens, int option, bool verified,
                      double cost) const;
  double trial_price(const Load& load, std::span<const double> tokens, int option) const;
  void pick_best(Load& load, std::span<const double> tokens) const;
  void consider_trial(const Load& load, std::span<const double> tokens);
  void follow_trial(Load& load, std::span<const double> tokens, std::optional<double> cost);

  bool fixed_;
  int row_limit_;
  std::vector<int> sizes_;
  AcceptanceEstimate acceptance_;
  Turnover turnover_;
  std::map<LoadKey, Load> loads_;
  double row_seconds_;            // The least that any step took per row: more than one further row costs.
  double recording_seconds_ = 0;  // How long recording a graph has lately kept the device waiting.

  // These describe the load of the latest steps.
  LoadKey current_{};
  std::vector<double> recent_units_;
  double unit_ = 0;  // Seconds for a cost of 1; 0 until enough steps were timed.
  std::optional<Trial> trial_;
};

}  // namespace gorgon
