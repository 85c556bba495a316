#pragma once

#include <memory>

#include "comm/collectives.h"
#include "core/model_config.h"
#include "core/step.h"
#include "kernels/backend.h"
#include "worker/worker_options.h"

namespace gorgon {

// One rank's share of every step. All ranks submit the same plans and get the same results.
class Worker : public StepRunner {
 public:
  // Loads this rank's weights. It calls no collective, so ranks can compare failures afterwards.
  Worker(const WorkerOptions& options, Backend& backend, Collectives& collectives);
  ~Worker() override;

  // Gives the KV cache what memory is left on the tightest rank, and warms up. Every rank calls it once.
  void start();

  const ModelConfig& config() const;
  const StepLimits& limits() const override;
  void submit(const StepPlan& plan) override;
  StepResult collect() override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon
