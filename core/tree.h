#pragma once

#include <span>
#include <string>
#include <vector>

namespace gorgon {

struct TreeNode {
  int parent = -1;
  int depth = 0;     // A draft at depth d comes from head d - 1.
  int rank = 0;      // Which of that head's tokens: 0 is its likeliest.
  float chance = 1;  // Estimated probability that the node is accepted.
};

// Node 0 is the root. Nodes come best first and parents first, so every prefix is a tree.
using MedusaTree = std::vector<TreeNode>;

// What a tree takes from the heads: how many of them, and how many tokens of any one.
struct TreeReach {
  int heads = 0;
  int ranks = 0;

  void cover(TreeReach other);
};

TreeReach reach_of(std::span<const TreeNode> nodes);

// Which trees a sequence may have in place of the usual one. None, unless Medusa heads draft.
struct TreeChoice {
  TreeReach reach;
  MedusaTree usual;
};

// Keeps the nodes whose paths take fewer than top_k[h] tokens from each head h. Later heads have no limit.
MedusaTree pruned(const MedusaTree& tree, std::span<const int> top_k);

// accuracy[head][rank]: how often that head's token of that rank is the right one.
using HeadAccuracies = std::vector<std::vector<float>>;

// What trained heads usually reach, for when nothing was measured.
HeadAccuracies typical_accuracies(int heads);

// The tree of at most `drafts` drafts with the most expected tokens.
MedusaTree best_tree(const HeadAccuracies& accuracies, int drafts);

// From `medusa_choices`, given as JSON text or as a file's path. Adds missing ancestors.
// Throws InputError, naming the path at fault.
MedusaTree read_medusa_choices(const std::string& json_or_file, int heads);

// Each draft as the ranks that lead to it, in the tree's order.
std::vector<std::vector<int>> paths_of(const MedusaTree& tree);
std::string to_medusa_choices(const MedusaTree& tree);

}  // namespace gorgon
