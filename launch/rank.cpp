#include "launch/rank.h"

#include "comm/watchdog.h"
#include "core/errors.h"
#include "core/io/log.h"
#include "launch/generation_config.h"
#include "launch/rank_exchange.h"
#include "launch/rank_identity.h"
#include "launch/worker_defaults.h"
#include "worker/capacity.h"
#include "worker/drafters/drafter_table.h"
#include "worker/memory_fit.h"

namespace gorgon {

Rank::Rank(World& world, EngineFlags flags) : world_(&world), flags_(std::move(flags)) {
  world.watchdog().set_timeout(flags_.step_timeout);
  const auto resolve = [&] {
    worker_options_ = resolve_worker_options(flags_);
    config_ = read_model_config(worker_options_.model);
    for (const std::string& remark : config_.remarks) log::info(remark);
    flags_.engine.sampling_defaults = sampling_defaults_of(worker_options_.model, flags_.generation_config);
  };
  // Rank 0 goes first, so that a download shows its progress and ranks that share its cache skip it.
  world.together([&] {
    if (world.is_leader()) resolve();
  });
  world.together([&] {
    if (!world.is_leader()) resolve();
  });

  RankDevice device = open_rank_device(world, flags_);
  worker_options_.ranks_on_device = device.ranks_on_device;
  if (!device.backend->multiplies_fp8() && worker_options_.quantize != Quantize::Fp8) {
    worker_options_.widen_fp8 = true;
    if (config_.fp8_weights)
      log::info("this GPU does not multiply FP8, so the weights are widened to 16 bits");
  }
  if (!worker_options_.int4_in_fp8)
    worker_options_.int4_in_fp8 = device.backend->is_gpu() && device.backend->multiplies_fp8();
  world.together([&] {
    if (*worker_options_.int4_in_fp8 && !device.backend->multiplies_fp8())
      throw InputError("--int4-activations fp8 needs a Hopper GPU, or the CPU");
  });
  require_identical_ranks(world, worker_options_, *device.backend, flags_.exchange);
  ExchangeShape shape;
  world.together([&] {
    const bool gpu = device.backend->is_gpu();
    const StepLimits limits = choose_limits(worker_options_, config_, gpu);
    const DrafterEntry* drafter = leading_drafter(worker_options_.drafters);
    const int drafted_rows = drafter != nullptr ? drafter->rows_per_sequence * limits.slot_count : 0;
    shape = {std::max({limits.max_rows, limits.max_sampled_rows, drafted_rows, flags_.least_exchange_rows}),
             config_.hidden_size, choose_precision(worker_options_, config_, gpu).activations};
  });
  RankExchange exchange = connect_ranks(world, device, flags_.exchange, shape);
  backend_ = std::move(device.backend);
  collectives_ = std::move(exchange.collectives);
  exchange_ = exchange.name;
}

std::unique_ptr<Worker> Rank::start_worker(const WorkerOptions& options) const {
  std::unique_ptr<Worker> worker;
  // Ranks that share a device must all have freed what they are done with, before any looks at it.
  world_->together([] {});
  WorkerOptions fitted;
  world_->together([&] { fitted = require_fit(options, world_->size(), *backend_); });
  world_->together([&] { worker = std::make_unique<Worker>(fitted, *backend_, *collectives_); });
  const Watchdog::Deadline deadline(world_->watchdog(), "warming up", kStartUpSeconds);
  collectives_->set_patience(kStartUpSeconds);
  try {
    worker->start();
  } catch (const std::exception& error) {
    world_->watchdog().fail(error);  // Before the worker is torn down, which may wait for other ranks.
    throw;
  }
  // Just ahead of the watchdog, which could not say which rank is late.
  collectives_->set_patience(0.9 * flags_.step_timeout);
  return worker;
}

}  // namespace gorgon
