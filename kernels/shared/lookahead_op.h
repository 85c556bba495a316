#pragma once

#include "core/lookahead_shape.h"
#include "kernels/shared/draft_merge.h"

namespace gorgon {

struct LookaheadState {
  static constexpr int kPool = 512;
  struct Gram {
    int32_t found_at;  // The sequence's length at the time.
    TokenId tokens[kMaxStepTokens];
  };

  // Cell (column j, level i) stands i + j places after the root, which is cell (0, 0).
  TokenId window[kMaxStepTokens][kMaxDraftDepth];
  int32_t pooled;    // Ever.
  Gram pool[kPool];  // The latest.
};

// One round of lookahead decoding. The tokens that the last tree drew after the window's columns complete
// n-grams, and move the columns up. The next tree has the newest n-grams that begin with its root, and then
// the window.
struct AdvanceLookahead {
  static constexpr int kThreads = 256;
  static constexpr float kGuessGoesOn = 0.35F;
  static constexpr float kWindowChance = 1e-6F;  // Below every guess, so that a small tree drops the window.
  struct Scratch {
    TokenId drawn[kMaxStepTokens];
    TokenId guessed[kMaxTreeNodes];  // [guess, level]
    TokenId path[kMaxDraftDepth];
    DraftMerge merge;
  };
  SlotTable table;
  const PlacedSegment* segments = nullptr;
  const Verdict* verdicts = nullptr;
  const Outcome* outcomes = nullptr;
  int segment_count = 0;
  LookaheadShape shape;
  LookaheadState* states = nullptr;  // By slot.
  int node_limit = 0;

  int teams() const { return segment_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    if (verdicts[index].gained == 0) return;
    const PlacedSegment segment = segments[index];
    Slot& slot = table.slot(segment.slot);
    LookaheadState& state = states[static_cast<int>(segment.slot)];
    const TokenId* history = table.history(segment.slot);
    for_each(team, shape.window, [&](int column) {
      const bool verified = slot.has_drafter_state != 0 && segment.kind == SegmentKind::Tree;
      scratch.drawn[column] = verified ? drawn_after(state, column, segment) : kNoToken;
    });
    team.sync();
    if (team.leads()) {
      if (slot.has_drafter_state == 0) seed(state, history, slot.token_count);
      slot.has_drafter_state = 1;
      for (int column = 0; column < shape.window; ++column) {
        if (scratch.drawn[column] != kNoToken)
          move_up(state, column, scratch.drawn[column], slot.token_count);
      }
      state.window[0][0] = history[slot.token_count - 1];
    }
    int count = scratch.merge.load(team, slot.draft);
    team.sync();
    count = add_guesses(team, count, state, history, slot.token_count, scratch);
    for (int column = 0; column < shape.window; ++column) {
      const int length = column + shape.levels() - 1;
      for_each(team, length, [&](int i) { scratch.path[i] = on_path(state, column, i + 1); });
      team.sync();
      count =
          scratch.merge.add_chain(team, count, scratch.path, length, kWindowChance, [](int) { return 1.0F; });
    }
    scratch.merge.store(team, count, node_limit, slot.draft);
  }

 private:
  // A column follows the first cells of the columns before it.
  static constexpr TokenId on_path(const LookaheadState& state, int column, int depth) {
    return depth <= column ? state.window[depth][0] : state.window[column][depth - column];
  }

  // By its tokens, since other drafters may have reordered the tree, and the scheduler may have cut it.
  GORGON_SHARED TokenId drawn_after(const LookaheadState& state, int column,
                                    const PlacedSegment& segment) const {
    if (segment.rows == 1) return kNoToken;
    const DraftTree& draft = table.slot(segment.slot).draft;
    int node = 0;
    for (int depth = 1; depth < column + shape.levels(); ++depth) {
      const int parent = node;
      const TokenId token = on_path(state, column, depth);
      do {
        if (++node == segment.rows) return kNoToken;
      } while (draft.parents[node] != parent || draft.tokens[node] != token);
    }
    return outcomes[segment.first_sampled + node].token;
  }

  GORGON_SHARED void seed(LookaheadState& state, const TokenId* history, int length) const {
    state.pooled = 0;
    for (int cell = 0; cell < shape.window * shape.levels(); ++cell)
      state.window[cell % shape.window][cell / shape.window] = history[length - 1 - cell % length];
  }

  GORGON_SHARED void move_up(LookaheadState& state, int column, TokenId drawn, int length) const {
    LookaheadState::Gram& gram = state.pool[state.pooled++ % LookaheadState::kPool];
    gram.found_at = length;
    for (int level = 0; level < shape.levels(); ++level) gram.tokens[level] = state.window[column][level];
    gram.tokens[shape.levels()] = drawn;
    for (int level = 0; level < shape.levels(); ++level) state.window[column][level] = gram.tokens[level + 1];
  }

  // The n-grams of the prompt and the output count as pooled too.
  template <class Team>
  GORGON_SHARED int add_guesses(const Team& team, int count, const LookaheadState& state,
                                const TokenId* history, int length, Scratch& scratch) const {
    const int levels = shape.levels();
    const int pooled = state.pooled < LookaheadState::kPool ? state.pooled : LookaheadState::kPool;
    const int written = Max{}(length - levels < table.lookup_reach ? length - levels : table.lookup_reach, 0);
    const auto gram = [&](int id) {
      return id < written ? history + length - shape.ngram - id : state.pool[id - written].tokens;
    };
    for (int guess = 0; guess < shape.guesses; ++guess) {
      Candidate newest = Candidate::none();
      for_each(team, written + pooled, [&](int id) {
        if (gram(id)[0] != history[length - 1] || is_among(gram(id) + 1, scratch.guessed, guess)) return;
        const int found_at = id < written ? length - id : state.pool[id - written].found_at;
        newest = Best{}(newest, {static_cast<float>(found_at), id});
      });
      newest = team.reduce(newest, Best{});
      if (newest.id == kNoToken) break;
      TokenId* tokens = scratch.guessed + ptrdiff_t{guess} * levels;
      for_each(team, levels, [&](int i) { tokens[i] = gram(newest.id)[i + 1]; });
      team.sync();
      count = scratch.merge.add_chain(team, count, tokens, levels, 1 / static_cast<float>(guess + 1),
                                      [](int) { return kGuessGoesOn; });
    }
    return count;
  }

  GORGON_SHARED bool is_among(const TokenId* tokens, const TokenId* guessed, int guesses) const {
    for (int guess = 0; guess < guesses; ++guess) {
      int equal = 0;
      while (equal < shape.levels() && tokens[equal] == guessed[guess * shape.levels() + equal]) ++equal;
      if (equal == shape.levels()) return true;
    }
    return false;
  }
};

}  // namespace gorgon
