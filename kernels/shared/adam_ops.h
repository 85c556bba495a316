#pragma once

#include "kernels/shared/matrix_ops.h"

// The optimizer that trains heads.
namespace gorgon {

// A trained matrix with Adam's running means of its gradient and of its square. All are FP32.
struct Parameter {
  Matrix value;
  Matrix mean;
  Matrix mean_square;
};

// What all weights share in one step.
struct AdamRule {
  static constexpr float kMeanDecay = 0.9F;
  static constexpr float kSquareDecay = 0.99F;
  static constexpr float kEpsilon = 1e-8F;
  float gradient_scale = 1;
  float rate = 0;
  // 1 - decay^steps, which corrects for means that started at zero.
  float mean_share = 1;
  float square_share = 1;

  // Updates the running means, and returns the change.
  GORGON_SHARED float advance(const Parameter& parameter, int row, int col, float gradient) const {
    const float slope = gradient * gradient_scale;
    float& mean = parameter.mean.row<float>(row)[col];
    float& square = parameter.mean_square.row<float>(row)[col];
    mean += (1 - kMeanDecay) * (slope - mean);
    square += (1 - kSquareDecay) * (slope * slope - square);
    return -rate * (mean / mean_share) / (sqrtf(square / square_share) + kEpsilon);
  }
};

struct AdamStep {
  static constexpr int kThreads = 256;
  AdamRule rule;
  Parameter weight;
  Matrix gradient;  // FP32; a sum over the batch.

  int teams() const { return gradient.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    for_each(team, gradient.cols, [&](int col) {
      weight.value.row<float>(row)[col] += rule.advance(weight, row, col, gradient.row<float>(row)[col]);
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

// One step for one Medusa head's block. A few features of a hidden state dwarf the rest, which would
// force a tiny rate. So the step is taken as if the input were standardized, and then translated back.
struct StandardizedAdamStep {
  static constexpr int kThreads = 256;
  static constexpr float kBiasPace = 10;  // A bias must do alone what a row's weights do together.
  AdamRule rule;
  Parameter weight;  // [outputs, hidden]
  Parameter bias;    // [1, outputs]
  int first_output = 0;
  // Sums over the batch, for the outputs from `first_output` on, with respect to standardized inputs.
  Matrix weight_gradient;
  const float* bias_gradient = nullptr;
  const FeatureScale* scales = nullptr;

  int teams() const { return weight_gradient.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row) const {
    const int output = first_output + row;
    float shift = 0;
    for_each(team, weight_gradient.cols, [&](int col) {
      const float change =
          rule.advance(weight, output, col, weight_gradient.row<float>(row)[col]) * scales[col].scale;
      weight.value.row<float>(output)[col] += change;
      shift += change * scales[col].mean;
    });
    shift = team.reduce(shift, Sum{});
    if (!team.leads()) return;
    bias.value.row<float>(0)[output] += kBiasPace * rule.advance(bias, 0, output, bias_gradient[row]) - shift;
  }
};

}  // namespace gorgon
