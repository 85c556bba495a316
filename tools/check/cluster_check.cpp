#include "tools/check/cluster_check.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>

#include "comm/collectives/exchange_trial.h"
#include "comm/collectives/nccl_collectives.h"
#include "comm/collectives/nccl_version.h"
#include "comm/mpi_version.h"
#include "comm/watchdog.h"
#include "kernels/cuda/cuda_backend.h"
#include "launch/rank_exchange.h"
#include "tools/bench/exchange_timing.h"

namespace gorgon {
namespace {

Report versions_of(World& world, const Backend& backend) {
  Report versions;
  versions.add("gorgon", GORGON_VERSION).add("mpi", mpi_version());
  if constexpr (kHasCuda) {
    if (backend.is_gpu())
      world.together(
          [&] { versions.add("cuda", cuda_versions()).add("nccl", nccl_version_text(nccl_version())); });
  }
  return versions;
}

std::vector<Report> placement_of(World& world, const RankDevice& device) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::vector<std::string> hosts = world.all_gather(host.data());
  const std::vector<std::string> names = world.all_gather(device.backend->device_name());
  std::vector<Report> rows(world.size());
  for (int rank = 0; rank < world.size(); ++rank) {
    const Resources& own = device.ranks[rank];
    rows[rank]
        .add("rank", rank)
        .add("host", hosts[rank])
        .add("device", names[rank])
        .add("cores", own.cpus.size());
    if (device.backend->is_gpu()) rows[rank].add("uuid", own.gpus[gpu_share(device.ranks, rank).device]);
  }
  return rows;
}

void judge_peers(const RankExchange& exchange, const RankDevice& device, CheckResult& result) {
  result.report.add("peer_access", exchange.name == "peer"         ? "works"
                                   : exchange.why_not_peer.empty() ? "not tried"
                                                                   : exchange.why_not_peer);
  if (exchange.why_not_peer.empty()) return;
  std::string advice = "NCCL is used, which is slower; ";
  if (exchange.peer_test_failed) {
    advice += fmt::format("the same fault may reach it: {}", kBadLinkAdvice);
  } else if (on_one_node(device.ranks)) {
    advice += "see whether `nvidia-smi topo -p2p r` allows access, and whether all ranks see all cards";
  } else {
    advice += "a model that fits one node is faster there";
  }
  result.problems.push_back({"peer memory is not used: " + exchange.why_not_peer, advice});
  result.ok &= !exchange.peer_test_failed;
}

void run_checks(World& world, const EngineFlags& flags, int width, CheckResult& result) {
  const RankDevice device = open_rank_device(world, flags);
  Backend& backend = *device.backend;
  result.problems = placement_problems(device.ranks);
  result.report.add("versions", versions_of(world, backend)).add("placement", placement_of(world, device));
  result.report.add("deterministic", backend.deterministic());
  if (!flags.deterministic && !backend.deterministic())
    result.problems.push_back(
        {"answers may vary with the batch and the tree", "exact arithmetic needs Hopper GPUs"});

  const ExchangeShape shape{kMostTimedRows, width, backend.is_gpu() ? DType::BF16 : DType::F32};
  const RankExchange exchange = connect_ranks(world, device, flags.exchange, shape);
  result.report.add("exchange", exchange.name);
  if (world.size() == 1) return;
  const Watchdog::Deadline deadline(world.watchdog(), "timing the exchange", kStartUpSeconds);
  if (backend.is_gpu()) {
    judge_peers(exchange, device, result);
  } else if (const std::string failure =
                 try_exchange(world, backend, *exchange.collectives, shape, SumOrder::ByRank);
             !failure.empty()) {
    result.problems.push_back({"MPI failed the test on " + failure, "try another of MPI's transports"});
    result.ok = false;
    return;
  }
  std::vector<Report> times;
  for (const ExchangeTime& time : time_exchange(backend, *exchange.collectives, width, shape.dtype))
    times.emplace_back().add("rows", time.rows).add("microseconds", 1e6 * time.sum_and_norm_seconds);
  result.report.add("sum_and_norm", times);
}

}  // namespace

CheckResult check_cluster(World& world, const EngineFlags& flags, int width) {
  world.watchdog().set_timeout(flags.step_timeout);
  CheckResult result;
  result.report.add("ranks", world.size()).add("exchange", nullptr);
  try {
    run_checks(world, flags, width, result);
  } catch (const std::exception& error) {
    if (!world.agreed_to_fail()) result.fatal = std::current_exception();
    result.problems.push_back({error.what(), "no command can start until this is mended"});
    result.ok = false;
  }
  return result;
}

}  // namespace gorgon
