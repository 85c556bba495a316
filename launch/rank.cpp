#include "launch/rank.h"

#include "comm/watchdog.h"
#include "launch/rank_device.h"
#include "launch/rank_identity.h"
#include "launch/worker_defaults.h"
#include "worker/memory_fit.h"

namespace gorgon {

Rank::Rank(World& world, EngineFlags flags) : world_(&world), flags_(std::move(flags)) {
  world.watchdog().set_timeout(flags_.step_timeout);
  const auto resolve = [&] {
    worker_options_ = resolve_worker_options(flags_);
    config_ = read_model_config(worker_options_.model);
  };
  // Rank 0 goes first, so that a download shows its progress and ranks that share its cache skip it.
  world.together([&] {
    if (world.is_leader()) resolve();
  });
  world.together([&] {
    if (!world.is_leader()) resolve();
  });

  RankDevice device = open_rank_device(world, flags_);
  backend_ = std::move(device.backend);
  collectives_ = std::move(device.collectives);
  worker_options_.ranks_on_device = device.ranks_on_device;
  require_identical_ranks(world, worker_options_, *backend_);
}

std::unique_ptr<Worker> Rank::start_worker(const WorkerOptions& options) const {
  std::unique_ptr<Worker> worker;
  world_->together([&] { require_fit(options, world_->size(), *backend_); });
  world_->together([&] { worker = std::make_unique<Worker>(options, *backend_, *collectives_); });
  const Watchdog::Deadline deadline(world_->watchdog(), "warming up", kStartUpSeconds);
  try {
    worker->start();
  } catch (const std::exception& error) {
    world_->watchdog().fail(error);  // Before the worker is torn down, which may wait for other ranks.
    throw;
  }
  return worker;
}

}  // namespace gorgon
