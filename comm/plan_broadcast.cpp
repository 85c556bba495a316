#include "comm/plan_broadcast.h"

#include "comm/link.h"
#include "comm/plan_bytes.h"
#include "comm/watchdog.h"

namespace gorgon {
namespace {

// Reports before the stack unwinds, since tearing down a failed device can hang.
template <class Work>
auto reporting_failure(World& world, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    world.watchdog().fail(error);
    throw;
  }
}

}  // namespace

void LeadingRunner::submit(const StepPlan& plan) {
  const Watchdog::Deadline deadline(world_->watchdog(), "a step");
  reporting_failure(*world_, [&] {
    if (world_->size() > 1) world_->broadcast(to_bytes(plan));
    local_->submit(plan);
  });
  ++in_flight_;
}

void LeadingRunner::sample(const StepMasks& masks) {
  const Watchdog::Deadline deadline(world_->watchdog(), "a step");
  reporting_failure(*world_, [&] {
    if (world_->size() > 1) world_->broadcast(to_bytes(masks));
    local_->sample(masks);
  });
}

StepResult LeadingRunner::collect() {
  const Watchdog::Deadline deadline(world_->watchdog(), "a step");
  --in_flight_;
  return reporting_failure(*world_, [&] { return local_->collect(); });
}

void LeadingRunner::dismiss() {
  while (in_flight_ > 0) collect();
  world_->broadcast("");
}

void follow_plans(World& world, StepRunner& local) {
  int in_flight = 0;
  // Collecting waits for the device, which would delay the next plan. So it is put off until there is
  // no room for that plan, or none comes; then it brings the device's errors to light.
  const auto collect_oldest = [&] {
    if (in_flight == 0) return;
    local.collect();
    --in_flight;
  };
  reporting_failure(world, [&] {
    for (std::string bytes; !(bytes = world.link().broadcast("", collect_oldest)).empty();) {
      if (in_flight == local.limits().steps_in_flight) collect_oldest();
      const StepPlan plan = plan_from_bytes(bytes);
      local.submit(plan);
      if (plan.masked) local.sample(masks_from_bytes(world.link().broadcast("", {})));
      ++in_flight;
    }
    while (in_flight > 0) collect_oldest();
  });
}

}  // namespace gorgon
