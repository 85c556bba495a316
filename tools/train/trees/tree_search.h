#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/ids.h"
#include "core/tree.h"

namespace gorgon {

// Where the right token stood among each head's guesses, at each drafting position of some replies.
// That decides what any tree would have accepted, so trees can be compared without running them.
struct GuessRecord {
  static constexpr uint8_t kMissed = kMaxTreeNodes - 1;  // Too far down for any tree.
  static constexpr uint8_t kPastEnd = kMaxTreeNodes;     // The reply ends before that head's token.
  using Ranks = std::array<uint8_t, kMaxDraftDepth>;

  int heads = 0;
  std::vector<std::vector<Ranks>> replies;
};

// Of the ranks below GuessRecord::kMissed.
HeadAccuracies measure_accuracies(const GuessRecord& record);

// A tree of at most `drafts` drafts, by how often each whole path was right. Heads tend to be right
// together, so it is deeper than best_tree(), which takes them to be independent.
MedusaTree tune_tree(const GuessRecord& record, int drafts);

// What tune_tree()'s first nodes would give on new replies, for each of these node counts. Each reply is
// scored by a tree that was tuned without it, since a tree flatters the replies that chose it. The steps that
// read the prompts do not count.
std::vector<double> unseen_tokens_per_step(const GuessRecord& record, int drafts,
                                           const std::vector<int>& node_counts);

}  // namespace gorgon
