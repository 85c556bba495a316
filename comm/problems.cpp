#include "comm/problems.h"

#include <fmt/core.h>

#include <algorithm>

namespace gorgon {
namespace {

std::optional<Problem> bound_rank(const std::vector<Resources>& ranks) {
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const Resources& own = ranks[rank];
    const auto ranks_on_node = std::ranges::count(ranks, own.node, &Resources::node);
    if (own.cpus.size() == 1 && own.node_cpus >= 2 * ranks_on_node) {
      return Problem{fmt::format("rank {} and all its threads are bound to one of its node's {} cores", rank,
                                 own.node_cpus),
                     "use `mpirun --bind-to none`, or `srun --cpus-per-task`"};
    }
  }
  return std::nullopt;
}

std::optional<Problem> shared_cards(const std::vector<Resources>& ranks) {
  const bool on_gpus = std::ranges::none_of(ranks, [](const Resources& rank) { return rank.gpus.empty(); });
  if (!on_gpus || !gpu_share(ranks, 0).any_shared) return std::nullopt;
  return Problem{
      "there are more ranks than GPUs, and without MPS those that share one take turns, which is slow",
      "start one rank for each GPU"};
}

}  // namespace

std::optional<Problem> isolated_cards(const std::vector<Resources>& ranks) {
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    for (size_t other = 0; other < rank; ++other) {
      const Resources& a = ranks[other];
      const Resources& b = ranks[rank];
      if (a.node != b.node || a.gpus.size() != 1 || b.gpus.size() != 1 || a.gpus == b.gpus) continue;
      return Problem{fmt::format("ranks {} and {} share a node, but each sees only its own GPU, as under "
                                 "`--gpus-per-task=1`, so they may lose NVLink or fail to connect",
                                 other, rank),
                     "ask Slurm for `--gres=gpu:N` instead, or add `--gres-flags=allow-task-sharing`"};
    }
  }
  return std::nullopt;
}

std::vector<Problem> placement_problems(const std::vector<Resources>& ranks) {
  std::vector<Problem> problems;
  for (const auto& problem : {isolated_cards(ranks), bound_rank(ranks), shared_cards(ranks)}) {
    if (problem) problems.push_back(*problem);
  }
  return problems;
}

}  // namespace gorgon
