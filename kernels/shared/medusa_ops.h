#pragma once

#include "core/tree.h"
#include "kernels/shared/matrix_ops.h"
#include "kernels/shared/selection.h"
#include "kernels/shared/slot_table.h"

// The parts of Medusa's heads that are not matrix products. Their rows are [head, sequence].
namespace gorgon {

// How ranks share the output channels of each head's block. Shares are equal, so that they can be gathered,
// and so the last ones may overlap.
struct ChannelShares {
  int channels = 0;
  int ranks = 1;

  constexpr int each() const { return split_range(channels, 16, ranks, 0).size(); }
  constexpr Range of(int rank) const {
    const int end = (rank + 1) * each() < channels ? (rank + 1) * each() : channels;
    return {end - each(), end};
  }
};

// state = input + SiLU(product + bias).
struct MedusaResidual {
  static constexpr int kThreads = 256;
  Matrix input;    // [sequences, hidden] for the first block, else `state` itself.
  Matrix product;  // [ranks * sequences, heads * a rank's share of the channels]
  const float* bias = nullptr;
  Matrix state;
  int ranks = 1;

  constexpr int slices() const { return ceil_div(state.cols, kThreads); }
  int teams() const { return state.rows * slices(); }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const int row = index / slices();
    const Range cols = split_range(state.cols, kThreads, slices(), index % slices());
    const ChannelShares shares{state.cols, ranks};
    const int sequences = product.rows / ranks;
    const int head = row / sequences;
    for_each(team, cols.size(), [&](int i) {
      const int col = cols.begin + i;
      const int rank = col / shares.each();
      const float sum = element(product, rank * sequences + row % sequences,
                                head * shares.each() + col - shares.of(rank).begin);
      const float change = silu(sum + bias[head * state.cols + col]);
      set_element(state, row, col, element(input, row % input.rows, col) + change);
    });
  }
};

// The `k` best tokens of every tile of a shard's logits.
struct TopOfTiles {
  static constexpr int kThreads = 512;
  struct Scratch {
    TopSelector<kThreads> selector;
    float logits[kVocabTile];
    float largest;
  };
  Matrix logits;
  TokenId first_token = 0;
  int tiles = 0;
  int k = 0;
  Candidate* candidates = nullptr;  // [row, tile, k]

  int teams() const { return logits.rows * tiles; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    const Range cols = vocab_tile(index % tiles, logits.cols);
    const float* values = logits.row<float>(index / tiles) + cols.begin;
    for_each(team, cols.size(), [&](int i) { scratch.logits[i] = values[i]; });
    team.sync();
    scratch.selector.select(
        team, cols.size(), k,
        [&](int i) {
          return Candidate{scratch.logits[i], first_token + cols.begin + i};
        },
        [&](int rank, Candidate best) {
          candidates[int64_t{index} * k + rank] = best;
          if (rank == 0) scratch.largest = best.score;
        });
  }
};

// Gives each head's best tokens to the nodes at its depth.
struct FillMedusaTree {
  static constexpr int kThreads = 256;
  struct Scratch {
    TopSelector<kThreads> selector;
    TokenId ranked[kMaxTreeNodes];
  };
  static_assert(kMaxTreeNodes <= TopSelector<kThreads>::kMostChosen);
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  int segment_count = 0;
  int heads = 0;
  const Candidate* candidates = nullptr;  // [part, row, per_part]
  int parts = 1;
  int per_part = 0;
  int k = 0;
  const TokenId* token_map = nullptr;  // Optional.
  const TreeNode* nodes = nullptr;
  int node_count = 0;
  int most_nodes = kMaxTreeNodes;  // Of a slot's own tree, which takes the place of those.

  constexpr int teams() const { return heads * segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int row, Scratch& scratch) const {
    if (verdicts[row % segment_count].gained == 0) return;
    scratch.selector.select(
        team, parts * per_part, k,
        [&](int i) { return candidates[(int64_t{i / per_part} * teams() + row) * per_part + i % per_part]; },
        [&](int rank, Candidate best) { scratch.ranked[rank] = best.id == kNoToken ? 0 : best.id; });

    const int head = row / segment_count;
    const SlotId slot = segments[row % segment_count].slot;
    const int own_nodes = table.slot(slot).tree_nodes;
    const TreeNode* tree = own_nodes > 0 ? table.rules(slot).tree : nodes;
    const int count = own_nodes == 0 ? node_count : own_nodes < most_nodes ? own_nodes : most_nodes;
    DraftTree& draft = table.slot(slot).draft;
    for_each(team, count, [&](int index) {
      const TreeNode node = tree[index];
      if (node.depth != head + 1) return;
      const TokenId token = scratch.ranked[node.rank];
      draft.tokens[index] = token_map != nullptr ? token_map[token] : token;
      draft.parents[index] = static_cast<int8_t>(node.parent);
      draft.chances[index] = node.chance;
    });
    if (head == 0 && team.leads()) draft.count = count;
  }
};

}  // namespace gorgon
