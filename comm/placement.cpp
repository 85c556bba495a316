#include "comm/placement.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>

namespace gorgon {
namespace {

// Containers and namespaces on one machine may have several host names, but share its cores.
std::string own_node() {
  std::string boot_id;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id) return boot_id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<int> own_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {0};
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

double own_cpu_quota() {
  double quota = 0;
  double period = 0;
  return std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period ? quota / period : 0;
}

template <class Value>
std::vector<std::vector<Value>> gather_lists(World& world, const std::vector<Value>& own) {
  std::vector<std::vector<Value>> lists;
  for (const std::string& text : world.all_gather(fmt::format("{}", fmt::join(own, " ")))) {
    std::istringstream words(text);
    lists.emplace_back(std::istream_iterator<Value>(words), std::istream_iterator<Value>());
  }
  return lists;
}

}  // namespace

std::vector<Resources> gather_resources(World& world, const std::vector<std::string>& gpus) {
  const auto nodes = world.all_gather(own_node());
  const auto cpu_lists = gather_lists(world, own_cpus());
  const auto quotas = gather_lists<double>(world, {own_cpu_quota()});
  const auto node_cpus = gather_lists<int>(world, {static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN))});
  const auto gpu_lists = gather_lists(world, gpus);
  std::vector<Resources> ranks(world.size());
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    ranks[rank] = {nodes[rank], cpu_lists[rank], quotas[rank].front(), gpu_lists[rank],
                   node_cpus[rank].front()};
  }
  return ranks;
}

bool on_one_node(const std::vector<Resources>& ranks) {
  return std::ranges::count(ranks, ranks.front().node, &Resources::node) == std::ssize(ranks);
}

CpuShare cpu_share(const std::vector<Resources>& ranks, int rank) {
  constexpr double kRoundingSlack = 1e-6;
  const Resources& own = ranks[rank];
  std::map<int, int> users;
  int ranks_on_node = 0;
  for (const Resources& other : ranks) {
    if (other.node != own.node) continue;
    ++ranks_on_node;
    for (const int cpu : other.cpus) ++users[cpu];
  }
  double cores = 0;
  for (const int cpu : own.cpus) cores += 1.0 / users[cpu];
  if (own.cpu_quota > 0) cores = std::min(cores, own.cpu_quota / ranks_on_node);
  const int whole_cores = static_cast<int>(cores + kRoundingSlack);
  return {std::max(whole_cores, 1), ranks_on_node, whole_cores == 0};
}

GpuShare gpu_share(const std::vector<Resources>& ranks, int rank) {
  GpuShare share;
  std::map<std::string, int> users;
  for (const Resources& other : ranks) {
    const auto card =
        std::ranges::min_element(other.gpus, {}, [&](const std::string& uuid) { return users[uuid]; });
    if (++users[*card] > 1) share.any_shared = true;
    if (&other == &ranks[rank]) share.device = static_cast<int>(card - other.gpus.begin());
  }
  share.ranks_on_device = users[ranks[rank].gpus[share.device]];
  return share;
}

}  // namespace gorgon
