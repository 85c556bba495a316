#pragma once

#include <memory>
#include <vector>

#include "worker/drafters/drafter.h"
#include "worker/model/model.h"
#include "worker/worker_options.h"

namespace gorgon {

// The shape of the Medusa heads that a worker makes up for random weights.
MedusaShape random_medusa_shape(const WorkerOptions& options, const ModelConfig& config);

// In the order in which they must propose. No slot reaches `positions`. Throws InputError.
std::vector<std::unique_ptr<Drafter>> make_drafters(const WorkerOptions& options, const Model& model,
                                                    const StepLimits& limits, int positions, Arena& weights,
                                                    Arena& workspace, Collectives& collectives);

}  // namespace gorgon
