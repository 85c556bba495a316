#include "launch/rank_device.h"

#include <fmt/core.h>

#include <algorithm>

#include "comm/link.h"
#include "comm/problems.h"
#include "core/errors.h"
#include "core/io/log.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"

namespace gorgon {
namespace {

struct Cards {
  std::vector<std::string> uuids;
  std::string why_none;
};

Cards usable_cards(const EngineFlags& flags) {
  if (flags.device == Device::Cpu) return {};
  if (flags.worker.dtype == DType::F32) return {{}, "--dtype fp32 runs only on the CPU"};
  Cards cards{{}, "this build has no CUDA backend"};
  if constexpr (kHasCuda) {
    const CudaDevices devices = find_cuda_devices();
    cards.why_none = devices.why_none;
    for (int device = 0; device < devices.count; ++device) cards.uuids.push_back(cuda_device_uuid(device));
  }
  return cards;
}

void open_cpu(RankDevice& device, World& world, const EngineFlags& flags, const CpuShare& share) {
  const int threads = flags.threads > 0 ? flags.threads : share.threads;
  world.together([&] { device.backend = make_cpu_backend(threads); });
  device.ranks_on_device = share.ranks_on_node;
}

void open_gpu(RankDevice& device, World& world, const EngineFlags& flags, const GpuShare& share) {
  if constexpr (kHasCuda) {
    world.together([&] { device.backend = make_cuda_backend(share.device, flags.deterministic); });
    device.ranks_on_device = share.ranks_on_device;
    if (!flags.deterministic && !device.backend->deterministic())
      log::warn("answers may vary with the batch and the tree: exact arithmetic needs a Hopper GPU");
  }
}

}  // namespace

RankDevice open_rank_device(World& world, const EngineFlags& flags) {
  Cards cards;
  world.together([&] { cards = usable_cards(flags); });
  const auto ranks = gather_resources(world, cards.uuids);
  const bool on_gpu = flags.device == Device::Cuda ||
                      std::ranges::any_of(ranks, [](const Resources& rank) { return !rank.gpus.empty(); });
  world.together([&] {
    if (!on_gpu || !cards.uuids.empty()) return;
    const char* demand =
        flags.device == Device::Cuda ? "--device cuda needs a GPU" : "only some ranks see a GPU";
    throw InputError(fmt::format("{}: {}", demand, cards.why_none));
  });

  const CpuShare cpus = cpu_share(ranks, world.rank());
  world.link().set_crowded(cpus.crowded);
  RankDevice device;
  if (on_gpu) {
    open_gpu(device, world, flags, gpu_share(ranks, world.rank()));
  } else {
    open_cpu(device, world, flags, cpus);
  }
  device.ranks = ranks;
  for (const Problem& problem : placement_problems(ranks)) log::warn(problem.text());

  const bool fell_back = !on_gpu && flags.device == Device::Auto;
  log::info(fmt::format("{} rank{} on {}{}", world.size(), world.size() == 1 ? "" : "s",
                        device.backend->device_name(), fell_back ? "; no GPU: " + cards.why_none : ""));
  return device;
}

}  // namespace gorgon
