#include "core/tree.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/errors.h"
#include "core/ids.h"
#include "core/io/json_file.h"

namespace gorgon {
namespace {

using Path = std::vector<int>;

constexpr int kMaxDrafts = kMaxTreeNodes - 1;

TreeNode child_of(const MedusaTree& tree, int parent, int rank, const HeadAccuracies& accuracies) {
  const TreeNode& above = tree[parent];
  return {parent, above.depth + 1, rank, above.chance * accuracies[above.depth][rank]};
}

bool is_inline(const std::string& json_or_file) {
  const size_t start = json_or_file.find_first_not_of(" \t\r\n");
  return start != std::string::npos && json_or_file[start] == '[';
}

nlohmann::json read_choices(const std::string& json_or_file) {
  if (is_inline(json_or_file)) return nlohmann::json::parse(json_or_file, nullptr, false);
  if (std::error_code ignored; !std::filesystem::exists(json_or_file, ignored)) {
    throw InputError(
        fmt::format("medusa_choices: '{}' is neither a JSON list nor a readable file", json_or_file));
  }
  return read_json_file(json_or_file);
}

Path checked_path(const nlohmann::json& entry, int heads, const std::string& source) {
  const auto refuse = [&](const std::string& why) {
    return InputError(fmt::format("{}: the path {} {}", source, entry.dump(), why));
  };
  const auto is_rank = [](const nlohmann::json& rank) {
    return rank.is_number_unsigned() && rank.get<uint64_t>() < kMaxDrafts;
  };
  if (!entry.is_array() || entry.empty() || !std::all_of(entry.begin(), entry.end(), is_rank)) {
    throw refuse(fmt::format("must be a list of one or more ranks from 0 to {}", kMaxDrafts - 1));
  }
  const auto depth = static_cast<int>(entry.size());
  if (depth > kMaxDraftDepth) throw refuse(fmt::format("is deeper than the limit of {}", kMaxDraftDepth));
  if (depth > heads) throw refuse(fmt::format("needs {} heads, but there are {}", depth, heads));
  return entry.get<Path>();
}

}  // namespace

void TreeReach::cover(TreeReach other) {
  heads = std::max(heads, other.heads);
  ranks = std::max(ranks, other.ranks);
}

TreeReach reach_of(std::span<const TreeNode> nodes) {
  TreeReach reach;
  for (const TreeNode& node : nodes) reach.cover({node.depth, node.rank + 1});
  return reach;
}

MedusaTree pruned(const MedusaTree& tree, std::span<const int> top_k) {
  constexpr int kDropped = -1;
  MedusaTree kept(1);
  std::vector<int> places{0};
  for (TreeNode node : std::span(tree).subspan(1)) {
    node.parent = places[node.parent];
    const bool stays =
        node.parent != kDropped && (node.depth > std::ssize(top_k) || node.rank < top_k[node.depth - 1]);
    places.push_back(stays ? static_cast<int>(kept.size()) : kDropped);
    if (stays) kept.push_back(node);
  }
  return kept;
}

HeadAccuracies typical_accuracies(int heads) {
  // A smooth curve in the range that Medusa heads are known for: the first head is right a little
  // over half the time, and later heads spread their bets.
  HeadAccuracies accuracies(heads, std::vector<float>(kMaxDrafts));
  for (int head = 0; head < heads; ++head) {
    const float best = 0.55F / (1.0F + 0.6F * static_cast<float>(head));
    const float falloff = 1.3F + 0.9F / static_cast<float>(head + 1);
    for (int rank = 0; rank < kMaxDrafts; ++rank) {
      accuracies[head][rank] = best * std::pow(static_cast<float>(rank + 1), -falloff);
    }
  }
  return accuracies;
}

MedusaTree best_tree(const HeadAccuracies& accuracies, int drafts) {
  const int depth_limit = std::min(static_cast<int>(accuracies.size()), kMaxDraftDepth);
  MedusaTree tree(1);
  std::vector<TreeNode> frontier;
  for (int added = 0; added < std::min(drafts, kMaxDrafts); ++added) {
    if (const int depth = tree.back().depth; depth < depth_limit) {
      const int ranks = std::min(static_cast<int>(accuracies[depth].size()), kMaxDrafts);
      for (int rank = 0; rank < ranks; ++rank) frontier.push_back(child_of(tree, added, rank, accuracies));
    }
    if (frontier.empty()) break;
    const auto best = std::ranges::max_element(frontier, {}, &TreeNode::chance);
    tree.push_back(*best);
    frontier.erase(best);
  }
  return tree;
}

MedusaTree read_medusa_choices(const std::string& json_or_file, int heads) {
  const auto choices = read_choices(json_or_file);
  const std::string source = is_inline(json_or_file) ? "medusa_choices" : json_or_file;
  if (!choices.is_array()) {
    throw InputError(fmt::format(
        "medusa_choices: '{}' is not a JSON list of paths, such as [[0], [0, 0], [1]]", json_or_file));
  }
  // The list's own order is kept, since tuned trees are stored best first.
  const HeadAccuracies accuracies = typical_accuracies(heads);
  MedusaTree tree(1);
  for (const auto& entry : choices) {
    int node = 0;
    for (const int rank : checked_path(entry, heads, source)) {
      const auto known = std::ranges::find_if(
          tree, [&](const TreeNode& other) { return other.parent == node && other.rank == rank; });
      const auto child = static_cast<int>(known - tree.begin());
      if (known == tree.end()) tree.push_back(child_of(tree, node, rank, accuracies));
      node = child;
    }
    if (tree.size() > kMaxTreeNodes) {
      throw InputError(fmt::format("{}: with the path {} and all ancestors, the tree passes {} drafts",
                                   source, entry.dump(), kMaxDrafts));
    }
  }
  return tree;
}

std::vector<Path> paths_of(const MedusaTree& tree) {
  std::vector<Path> paths(tree.size());
  for (size_t node = 1; node < tree.size(); ++node) {
    paths[node] = paths[tree[node].parent];
    paths[node].push_back(tree[node].rank);
  }
  return {paths.begin() + 1, paths.end()};
}

std::string to_medusa_choices(const MedusaTree& tree) { return nlohmann::json(paths_of(tree)).dump(); }

}  // namespace gorgon
