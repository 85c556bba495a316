#pragma once

#include <limits>

#include "kernels/shared/matrix_ops.h"
#include "kernels/shared/selection.h"

// What training Medusa heads needs beside matrix products. No matrix here is FP8.
namespace gorgon {

struct Transpose {
  static constexpr int kThreads = 256;
  static constexpr int kTile = 32;
  struct Scratch {
    float tile[kTile][kTile + 1];  // The extra column spreads a column over all banks.
  };
  Matrix in;
  Matrix out;

  constexpr int tiles_across() const { return ceil_div(in.cols, kTile); }
  int teams() const { return ceil_div(in.rows, kTile) * tiles_across(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    const int top = index / tiles_across() * kTile;
    const int left = index % tiles_across() * kTile;
    const auto inside = [&](int row, int col) { return top + row < in.rows && left + col < in.cols; };
    for_each(team, kTile * kTile, [&](int i) {
      const int row = i / kTile;
      const int col = i % kTile;
      if (inside(row, col)) scratch.tile[row][col] = element(in, top + row, left + col);
    });
    team.sync();
    for_each(team, kTile * kTile, [&](int i) {
      const int row = i % kTile;
      const int col = i / kTile;
      if (inside(row, col)) set_element(out, left + col, top + row, scratch.tile[row][col]);
    });
  }
};

struct SumRows {
  static constexpr int kThreads = 256;
  Matrix in;
  float* sums = nullptr;  // [in.rows]

  int teams() const { return in.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    float sum = 0;
    for_each(team, in.cols, [&](int col) { sum += element(in, row, col); });
    sum = team.reduce(sum, Sum{});
    if (team.leads()) sums[row] = sum;
  }
};

// What the other ranks need to know of one row of a shard's logits.
struct LogitSummary {
  static constexpr float kNothing = std::numeric_limits<float>::lowest();

  float largest = kNothing;
  float mass = 0;                 // The sum of exp(logit - largest).
  float target_logit = kNothing;  // Known to one shard.

  static GORGON_SHARED LogitSummary join(LogitSummary a, LogitSummary b) {
    const float both = Max{}(a.largest, b.largest);
    return {both, a.mass * expf(a.largest - both) + b.mass * expf(b.largest - both),
            Max{}(a.target_logit, b.target_logit)};
  }
};

// A shard of FP32 logits, and the token that each row should predict.
struct ScoredLogits {
  // Logits are the bulk of all memory traffic, so a thread loads this many before it uses any.
  static constexpr int kBatch = 8;
  Matrix logits;
  TokenId first_token = 0;
  const TokenId* targets = nullptr;         // [rows]; kNoToken if a row has none.
  const LogitSummary* summaries = nullptr;  // [shard, row], from SummarizeLogits.
  int shards = 1;

  GORGON_SHARED LogitSummary whole_row(int row) const {
    LogitSummary whole = summaries[row];
    for (int shard = 1; shard < shards; ++shard) {
      whole = LogitSummary::join(whole, summaries[shard * logits.rows + row]);
    }
    return whole;
  }

  // Calls body(values, first, step) with the logits at columns first, first + step, and so on.
  // Those past the end are kBanned.
  template <class Team, class Body>
  GORGON_SHARED void for_each_batch(const Team& team, int row, Body body) const {
    const float* source = logits.row<float>(row);
    for (int first = team.thread(); first < logits.cols; first += kBatch * team.size()) {
      float values[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        const int col = first + i * team.size();
        values[i] = col < logits.cols ? source[col] : kBanned;
      }
      body(values, first, team.size());
    }
  }
};

struct SummarizeLogits {
  static constexpr int kThreads = 512;
  ScoredLogits scored;
  LogitSummary* summaries = nullptr;  // [rows]

  int teams() const { return scored.logits.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    if (scored.targets[row] == kNoToken) return;
    LogitSummary mine;
    scored.for_each_batch(team, row, [&](const float* values, int /*first*/, int /*step*/) {
      float largest = mine.largest;
      for (int i = 0; i < ScoredLogits::kBatch; ++i) largest = Max{}(largest, values[i]);
      mine.mass *= expf(mine.largest - largest);
      mine.largest = largest;
      for (int i = 0; i < ScoredLogits::kBatch; ++i) mine.mass += expf(values[i] - largest);
    });
    const int target = scored.targets[row] - scored.first_token;
    if (target >= 0 && target < scored.logits.cols) mine.target_logit = scored.logits.row<float>(row)[target];
    mine = team.reduce(mine, [](LogitSummary a, LogitSummary b) { return LogitSummary::join(a, b); });
    if (team.leads()) summaries[row] = mine;
  }
};

// Each row's cross-entropy, and the gradient of weight * cross-entropy for this shard's logits.
// A later head's draft counts only if this one's is accepted, so its weight is weight * p(target)^focus.
struct CrossEntropyGradient {
  static constexpr int kThreads = 512;
  ScoredLogits scored;
  const float* weights = nullptr;  // [rows], like the other arrays.
  float focus = 0;
  float* next_weights = nullptr;
  float* losses = nullptr;
  Matrix gradient;

  int teams() const { return scored.logits.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const bool counts = scored.targets[row] != kNoToken;
    const LogitSummary whole = counts ? scored.whole_row(row) : LogitSummary{0, 1, 0};
    const float log_mass = whole.largest + logf(whole.mass);
    const float weight = weights[row];
    if (team.leads()) {
      losses[row] = log_mass - whole.target_logit;
      next_weights[row] = weight * expf(-focus * losses[row]);
    }
    const int target = scored.targets[row] - scored.first_token;
    scored.for_each_batch(team, row, [&](const float* values, int first, int step) {
      for (int i = 0; i < ScoredLogits::kBatch; ++i) {
        const int col = first + i * step;
        const float error = expf(values[i] - log_mass) - (col == target ? 1.0F : 0.0F);
        if (col < scored.logits.cols) set_element(gradient, row, col, counts ? weight * error : 0.0F);
      }
    });
  }
};

// How many of this shard's tokens a drafter would propose before the target.
struct CountBetterTokens {
  static constexpr int kThreads = 512;
  ScoredLogits scored;
  float* counts = nullptr;  // [rows]; FP32, so that all_reduce can add the shards'.

  int teams() const { return scored.logits.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const Candidate target{scored.whole_row(row).target_logit, scored.targets[row]};
    int count = 0;
    scored.for_each_batch(team, row, [&](const float* values, int first, int step) {
      for (int i = 0; i < ScoredLogits::kBatch; ++i) {
        count += Candidate{values[i], scored.first_token + first + i * step}.beats(target) ? 1 : 0;
      }
    });
    count = team.reduce(count, Sum{});
    if (team.leads()) counts[row] = static_cast<float>(count);
  }
};

// The way back through MedusaResidual.
struct ResidualGradient {
  static constexpr int kThreads = 256;
  Matrix state_gradient;  // FP32. Gains `through_weight` first, if that is set.
  Matrix through_weight;  // What reached the state through the next block's product.
  Matrix product;
  const float* bias = nullptr;
  Matrix product_gradient;

  int teams() const { return product.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    for_each(team, product.cols, [&](int col) {
      float& gradient = state_gradient.row<float>(row)[col];
      if (through_weight.data != nullptr) gradient += element(through_weight, row, col);
      const float input = element(product, row, col) + bias[col];
      const float sigmoid = 1.0F / (1.0F + expf(-input));
      set_element(product_gradient, row, col, gradient * sigmoid * (1.0F + input * (1.0F - sigmoid)));
    });
  }
};

// What standardizes one feature of a block's input: (value - mean) * scale.
struct FeatureScale {
  float mean = 0;
  float scale = 1;
};

// Standardizes each row of `features` in place.
struct Standardize {
  static constexpr int kThreads = 256;
  static constexpr float kPriorSamples = 8;  // Of variance 1. They steady a batch of few examples.
  Matrix features;                           // [hidden, examples]
  FeatureScale* scales = nullptr;

  int teams() const { return features.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const auto count = static_cast<float>(features.cols);
    float sum = 0;
    for_each(team, features.cols, [&](int col) { sum += element(features, row, col); });
    const float mean = team.reduce(sum, Sum{}) / count;
    const auto centered = [&](int col) { return element(features, row, col) - mean; };
    float squares = 0;
    for_each(team, features.cols, [&](int col) { squares += centered(col) * centered(col); });
    const float scale = sqrtf((count + kPriorSamples) / (team.reduce(squares, Sum{}) + kPriorSamples));
    for_each(team, features.cols, [&](int col) { set_element(features, row, col, centered(col) * scale); });
    if (team.leads()) scales[row] = {mean, scale};
  }
};

// A trained matrix with Adam's running means of its gradient and of its square. All are FP32.
struct Parameter {
  Matrix value;
  Matrix mean;
  Matrix mean_square;
};

// One step of Adam for one head's block. A few features of a hidden state dwarf the rest, which would
// force a tiny rate. So the step is taken as if the input were standardized, and then translated back.
struct AdamStep {
  static constexpr int kThreads = 256;
  static constexpr float kMeanDecay = 0.9F;
  static constexpr float kSquareDecay = 0.99F;
  static constexpr float kEpsilon = 1e-8F;
  static constexpr float kBiasPace = 10;  // A bias must do alone what a row's weights do together.
  Parameter weight;                       // [outputs, hidden]
  Parameter bias;                         // [1, outputs]
  int first_output = 0;
  // Sums over the batch, for the outputs from `first_output` on, with respect to standardized inputs.
  Matrix weight_gradient;
  const float* bias_gradient = nullptr;
  const FeatureScale* scales = nullptr;
  float gradient_scale = 1;
  float rate = 0;
  // 1 - decay^steps, which corrects for means that started at zero.
  float mean_share = 1;
  float square_share = 1;

  int teams() const { return weight_gradient.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const int output = first_output + row;
    float shift = 0;
    for_each(team, weight_gradient.cols, [&](int col) {
      const float change =
          advance(weight, output, col, weight_gradient.row<float>(row)[col]) * scales[col].scale;
      weight.value.row<float>(output)[col] += change;
      shift += change * scales[col].mean;
    });
    shift = team.reduce(shift, Sum{});
    if (!team.leads()) return;
    bias.value.row<float>(0)[output] += kBiasPace * advance(bias, 0, output, bias_gradient[row]) - shift;
  }

 private:
  // Updates the running means, and returns Adam's change.
  GORGON_SHARED float advance(const Parameter& parameter, int row, int col, float gradient) const {
    const float slope = gradient * gradient_scale;
    float& mean = parameter.mean.row<float>(row)[col];
    float& square = parameter.mean_square.row<float>(row)[col];
    mean += (1 - kMeanDecay) * (slope - mean);
    square += (1 - kSquareDecay) * (slope * slope - square);
    return -rate * (mean / mean_share) / (sqrtf(square / square_share) + kEpsilon);
  }
};

}  // namespace gorgon
