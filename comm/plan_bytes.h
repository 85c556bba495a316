#pragma once

#include <string>
#include <string_view>

#include "core/step.h"

// A plan as it travels between ranks. They all run the same build, so the layout is the host's own.
namespace gorgon {

std::string to_bytes(const StepPlan& plan);  // Never empty.

// Throws std::runtime_error unless the bytes are exactly one plan.
StepPlan plan_from_bytes(std::string_view bytes);

// Likewise.
std::string to_bytes(const StepMasks& masks);
StepMasks masks_from_bytes(std::string_view bytes);

}  // namespace gorgon
