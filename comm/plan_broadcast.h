#pragma once

#include "comm/world.h"
#include "core/step.h"

// Keeps all ranks' runners in step. An error in a runner fails the whole job, and is rethrown.
namespace gorgon {

// Rank 0's side: sends each plan to the other ranks, runs it here too, and has the watchdog time it.
class LeadingRunner : public StepRunner {
 public:
  LeadingRunner(World& world, StepRunner& local) : world_(&world), local_(&local) {}

  const StepLimits& limits() const override { return local_->limits(); }
  void submit(const StepPlan& plan) override;
  void sample(const StepMasks& masks) override;
  StepResult collect() override;

  // Drops the results that nobody collected, and lets follow_plans() return.
  void dismiss();

 private:
  World* world_;
  StepRunner* local_;
  int in_flight_ = 0;
};

// The other ranks' side: runs rank 0's plans until dismissed, and leaves no step uncollected.
void follow_plans(World& world, StepRunner& local);

}  // namespace gorgon
