#include "tools/train/trees/tree_search.h"

#include <algorithm>
#include <numeric>
#include <span>

namespace gorgon {
namespace {

using Ranks = GuessRecord::Ranks;

// Where steps start depends on the tree, and the tree on where they start. This many rounds settle both.
constexpr int kRounds = 3;
// A head's overall accuracy counts as this many observations, which steadies rarely reached nodes.
constexpr float kPriorWeight = 20;
constexpr size_t kFolds = 5;

int accepted_drafts(const Ranks& ranks, std::span<const TreeNode> tree) {
  int reached = 0;
  for (int node = 1; node < std::ssize(tree); ++node) {
    if (tree[node].parent == reached && tree[node].rank == ranks[tree[node].depth - 1]) reached = node;
  }
  return tree[reached].depth;
}

std::vector<Ranks> step_starts(const GuessRecord& record, std::span<const TreeNode> tree) {
  std::vector<Ranks> starts;
  for (const auto& reply : record.replies) {
    for (size_t at = 0; at < reply.size(); at += 1 + accepted_drafts(reply[at], tree)) {
      starts.push_back(reply[at]);
    }
  }
  return starts;
}

MedusaTree grow_tree(std::vector<Ranks> starts, const HeadAccuracies& accuracies, int drafts) {
  MedusaTree tree(1);
  std::vector<std::vector<Ranks>> reaching;  // For each node, the steps that accept it.
  reaching.push_back(std::move(starts));
  std::vector<TreeNode> frontier;
  for (int newest = 0; newest < drafts; ++newest) {
    if (const int head = tree[newest].depth; head < std::ssize(accuracies)) {
      std::array<float, GuessRecord::kPastEnd + 1> counts{};
      for (const Ranks& ranks : reaching[newest]) ++counts[ranks[head]];
      const float steps = static_cast<float>(reaching[newest].size()) + kPriorWeight;
      for (int rank = 0; rank < GuessRecord::kMissed; ++rank) {
        const float share = (counts[rank] + kPriorWeight * accuracies[head][rank]) / steps;
        frontier.push_back({newest, head + 1, rank, tree[newest].chance * share});
      }
    }
    const auto best = std::ranges::max_element(frontier, {}, &TreeNode::chance);
    const TreeNode node = *best;
    frontier.erase(best);
    tree.push_back(node);
    reaching.emplace_back();
    std::ranges::copy_if(reaching[node.parent], back_inserter(reaching.back()),
                         [&](const Ranks& ranks) { return ranks[node.depth - 1] == node.rank; });
  }
  return tree;
}

}  // namespace

HeadAccuracies measure_accuracies(const GuessRecord& record) {
  HeadAccuracies accuracies(record.heads);
  for (int head = 0; head < record.heads; ++head) {
    std::array<int64_t, GuessRecord::kPastEnd + 1> counts{};
    for (const auto& reply : record.replies) {
      for (const Ranks& ranks : reply) ++counts[ranks[head]];
    }
    const int64_t targets = std::max<int64_t>(1, std::reduce(counts.begin(), counts.end() - 1));
    for (int rank = 0; rank < GuessRecord::kMissed; ++rank) {
      accuracies[head].push_back(static_cast<float>(counts[rank]) / static_cast<float>(targets));
    }
  }
  return accuracies;
}

MedusaTree tune_tree(const GuessRecord& record, int drafts) {
  const HeadAccuracies accuracies = measure_accuracies(record);
  MedusaTree tree = best_tree(accuracies, drafts);
  for (int round = 0; round < kRounds; ++round) {
    tree = grow_tree(step_starts(record, tree), accuracies, std::min(drafts, kMaxTreeNodes - 1));
  }
  return tree;
}

std::vector<double> unseen_tokens_per_step(const GuessRecord& record, int drafts,
                                           const std::vector<int>& node_counts) {
  size_t tokens = 0;
  std::vector<size_t> steps(node_counts.size());
  for (size_t fold = 0; fold < std::min(kFolds, record.replies.size()); ++fold) {
    GuessRecord tuning{record.heads, {}};
    GuessRecord scored{record.heads, {}};
    for (size_t index = 0; index < record.replies.size(); ++index)
      (index % kFolds == fold ? scored : tuning).replies.push_back(record.replies[index]);
    const MedusaTree tree = tuning.replies.empty() ? best_tree(typical_accuracies(record.heads), drafts)
                                                   : tune_tree(tuning, drafts);
    for (const auto& reply : scored.replies) tokens += reply.size();
    for (size_t size = 0; size < steps.size(); ++size) {
      const size_t nodes = std::min<size_t>(node_counts[size], tree.size());
      steps[size] += step_starts(scored, std::span(tree).first(nodes)).size();
    }
  }
  std::vector<double> rates(steps.size());
  std::ranges::transform(steps, rates.begin(), [&](size_t count) {
    return count == 0 ? 1 : static_cast<double>(tokens) / static_cast<double>(count);
  });
  return rates;
}

}  // namespace gorgon
