#pragma once

#include "core/step.h"

// The engine's settings that a request may replace. Both take valid fields, and throw RequestError for what
// this engine cannot give.
namespace gorgon {

// Empty if the request asks for none.
MedusaTree own_tree(const SamplingParams& params, const StepLimits& limits);

AttentionWindow window_for(const SamplingParams& params, const StepLimits& limits);

}  // namespace gorgon
