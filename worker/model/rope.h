#pragma once

#include <vector>

#include "core/model_config.h"
#include "kernels/attention_args.h"

namespace gorgon {

// [position, head_dim / 2]. Angles are rounded to FP32, as they were when the models were trained.
std::vector<Rotation> rotation_table(const ModelConfig& config, int positions);

}  // namespace gorgon
