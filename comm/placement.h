#pragma once

#include <string>
#include <vector>

#include "comm/world.h"

// Which cores and which card each rank gets.
namespace gorgon {

// What a rank may use.
struct Resources {
  std::string node;
  std::vector<int> cpus;          // Its affinity.
  double cpu_quota = 0;           // The cores that its container may keep busy. 0: no limit.
  std::vector<std::string> gpus;  // UUIDs of the cards that it sees, by CUDA's numbering.
  int node_cpus = 0;
};

// Every rank's, given this rank's cards.
std::vector<Resources> gather_resources(World& world, const std::vector<std::string>& gpus);

bool on_one_node(const std::vector<Resources>& ranks);

struct CpuShare {
  int threads = 1;
  int ranks_on_node = 1;
  bool crowded = false;  // There is not even one core for this rank.
};

// Each core is divided among the ranks that may run on it.
CpuShare cpu_share(const std::vector<Resources>& ranks, int rank);

struct GpuShare {
  int device = 0;
  int ranks_on_device = 1;
  bool any_shared = false;  // Some card in the job has several ranks.
};

// In rank order, each takes the least used card that it sees. If all see all, that is its node-local
// rank modulo their number. Every rank must see a card.
GpuShare gpu_share(const std::vector<Resources>& ranks, int rank);

}  // namespace gorgon
