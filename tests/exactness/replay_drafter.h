#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "tests/harness/dice.h"
#include "worker/drafters/drafter.h"

namespace gorgon {

// Knows the answers. Each draft is a random tree of random tokens, and one path in it goes on as the
// script does that starts with the sequence, which forces long accepted runs. It needs the CPU backend.
class ReplayDrafter : public Drafter {
 public:
  ReplayDrafter(std::vector<std::vector<TokenId>> scripts, int vocab_size)
      : scripts_(std::move(scripts)), vocab_size_(vocab_size) {}

  std::vector<float> node_chances() const override {
    std::vector<float> chances(kMaxTreeNodes, 0.1F);
    chances[0] = 1;
    return chances;
  }

  void propose(const DraftContext& context) override {
    for (int index = 0; index < context.segment_count; ++index) {
      if (context.verdicts[index].gained == 0) continue;
      const SlotId id = context.segments[index].slot;
      Slot& slot = context.table.slot(id);
      plant(future_of({context.table.history(id), static_cast<size_t>(slot.token_count)}), slot.draft);
    }
  }

 private:
  std::span<const TokenId> future_of(std::span<const TokenId> history) const {
    for (const std::vector<TokenId>& script : scripts_) {
      if (script.size() > history.size() && std::equal(history.begin(), history.end(), script.begin())) {
        return std::span(script).subspan(history.size());
      }
    }
    return {};
  }

  void plant(std::span<const TokenId> future, DraftTree& tree) {
    const int true_depth = std::min(dice_.between(3, kMaxDraftDepth), static_cast<int>(future.size()));
    std::vector<int> depths{0};
    int tip = 0;
    tree.count = dice_.between(kMaxTreeNodes / 2, kMaxTreeNodes);
    for (int node = 1; node < tree.count; ++node) {
      const bool is_true = depths[tip] < true_depth && dice_.one_in(3);
      int parent = is_true ? tip : dice_.between(0, node - 1);
      if (depths[parent] == kMaxDraftDepth) parent = 0;
      tree.parents[node] = static_cast<int8_t>(parent);
      tree.tokens[node] = is_true ? future[depths[tip]] : dice_.between(0, vocab_size_ - 1);
      depths.push_back(depths[parent] + 1);
      if (is_true) tip = node;
    }
  }

  std::vector<std::vector<TokenId>> scripts_;
  int vocab_size_;
  Dice dice_{1};
};

}  // namespace gorgon
