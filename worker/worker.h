#pragma once

#include <memory>

#include "comm/collectives/collectives.h"
#include "core/model_config.h"
#include "core/step.h"
#include "kernels/backend.h"
#include "worker/worker_options.h"

namespace gorgon {

class Drafter;
class Model;

// One rank's share of every step. All ranks submit the same plans and get the same results.
class Worker : public StepRunner {
 public:
  // Loads this rank's weights. It calls no collective, so ranks can compare failures afterwards.
  Worker(const WorkerOptions& options, Backend& backend, Collectives& collectives);
  ~Worker() override;

  // Adds a drafter after those of the options. Call it before start().
  void add_drafter(std::unique_ptr<Drafter> drafter);

  // Gives the KV cache what memory is left on the tightest rank, and warms up. Every rank calls it once.
  void start();

  const ModelConfig& config() const;
  const StepLimits& limits() const override;
  void submit(const StepPlan& plan) override;
  void sample(const StepMasks& masks) override;
  StepResult collect() override;

  // Queues only the forward pass, for up to max_rows sampled rows, and returns their hidden states after
  // the final norm. No slot advances, so a sequence goes on by a new admission with its `cached` length.
  Matrix encode(const StepPlan& plan);

  const Model& model() const;
  const Drafter& first_drafter() const;
  // This rank's share of the latest step's logits.
  Matrix logits(int rows) const;
  size_t weight_bytes() const;
  size_t workspace_bytes() const;
  size_t kv_page_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon
