#include "launch/rank_exchange.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "comm/collectives/exchange_trial.h"
#include "comm/collectives/mpi_collectives.h"
#include "comm/collectives/nccl_collectives.h"
#include "comm/collectives/ordered_collectives.h"
#include "comm/collectives/solo_collectives.h"
#include "comm/watchdog.h"
#include "core/errors.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

constexpr double kTrialPatience = 20;

[[maybe_unused]] std::shared_ptr<Collectives> connect_nccl(World& world, const RankDevice& device,
                                                           const ExchangeShape& shape) {
  if constexpr (kHasCuda) {
    Backend& backend = *device.backend;
    NcclSetup setup{.rank = world.rank(),
                    .size = world.size(),
                    .shares_devices = gpu_share(device.ranks, world.rank()).any_shared,
                    .window_bytes = backend.deterministic() ? 0 : shape.bytes(),
                    .broadcast = [&world](void* data, size_t bytes) { world.broadcast(data, bytes); }};
    world.together([&] { setup.oldest_version = nccl_version(); });
    for (const std::string& version : world.all_gather(std::to_string(setup.oldest_version)))
      setup.oldest_version = std::min(setup.oldest_version, std::stoi(version));

    std::unique_ptr<Collectives> nccl = make_nccl_collectives(backend, setup);
    if (backend.deterministic()) nccl = make_ordered_collectives(backend, std::move(nccl));
    const std::string failure = try_exchange(world, backend, *nccl, shape, SumOrder{backend.deterministic()});
    // Not World::together(): NCCL may be stuck, and then only the watchdog can end the job.
    if (!failure.empty())
      throw std::runtime_error(
          fmt::format("NCCL failed the start-up test on {}; {}", failure, kBadLinkAdvice));
    return nccl;
  }
  return nullptr;
}

RankExchange connect_gpus(World& world, const RankDevice& device, ExchangeChoice choice,
                          const ExchangeShape& shape) {
  const Watchdog::Deadline deadline(world.watchdog(), "connecting the GPUs", kStartUpSeconds);
  RankExchange exchange;
  exchange.name = "nccl";
  try {
    exchange.collectives = connect_nccl(world, device, shape);
  } catch (const std::runtime_error& error) {
    const std::optional<Problem> cause = isolated_cards(device.ranks);
    if (!cause) throw;
    throw InputError(fmt::format("{} ({})", cause->text(), error.what()));
  }
  if (choice == ExchangeChoice::Nccl) return exchange;

  PeerConnection peers{nullptr, "the ranks are on several nodes"};
  if constexpr (kHasCuda) {
    if (on_one_node(device.ranks)) peers = connect_peers(*device.backend, world, shape, exchange.collectives);
  }
  return prefer_peers(world, *device.backend, shape, std::move(peers), exchange);
}

std::string describe(const RankExchange& exchange, const Backend& backend, const ExchangeShape& shape) {
  if (exchange.name == "peer") return "over peer memory, in rank order and fused with the norm";
  if (exchange.name == "mpi") return "over MPI, in rank order";
  if (backend.deterministic()) return "over NCCL, in rank order";
  const bool has_window = exchange.collectives->exchange_memory(shape.bytes()) != nullptr;
  return fmt::format("in NCCL's own order, {} a registered window", has_window ? "with" : "without");
}

}  // namespace

RankExchange prefer_peers(World& world, Backend& backend, const ExchangeShape& shape, PeerConnection peers,
                          RankExchange fallback) {
  fallback.why_not_peer = peers.why_not;
  if (!peers.collectives) return fallback;
  peers.collectives->set_patience(kTrialPatience);
  const std::string failure = try_exchange(world, backend, *peers.collectives, shape, SumOrder::ByRank);
  if (failure.empty()) return {std::move(peers.collectives), "peer", "", false};
  world.together([&] { backend.synchronize(); });  // Before this rank unmaps what its kernels use.
  fallback.why_not_peer = "it failed the start-up test on " + failure;
  fallback.peer_test_failed = true;
  return fallback;
}

RankExchange connect_ranks(World& world, const RankDevice& device, ExchangeChoice choice,
                           const ExchangeShape& shape) {
  Backend& backend = *device.backend;
  if (world.size() == 1) return {std::make_shared<SoloCollectives>(backend), "none", "", false};
  RankExchange exchange = backend.is_gpu()
                              ? connect_gpus(world, device, choice, shape)
                              : RankExchange{make_mpi_collectives(backend, world), "mpi", "", false};
  world.together([&] {
    if (!backend.is_gpu() && choice != ExchangeChoice::Auto)
      throw InputError("--exchange is for GPUs; CPU ranks sum over MPI");
    if (choice == ExchangeChoice::Peer && exchange.name != "peer")
      throw InputError("--exchange peer cannot be used: " + exchange.why_not_peer);
  });
  exchange.collectives->set_patience(kStartUpSeconds);
  const std::string line =
      fmt::format("exchange {}: the ranks sum {}", exchange.name, describe(exchange, backend, shape));
  if (exchange.why_not_peer.empty()) {
    log::info(line);
  } else {
    log::warn(fmt::format("{}; peer memory is not used: {}", line, exchange.why_not_peer));
  }
  return exchange;
}

}  // namespace gorgon
