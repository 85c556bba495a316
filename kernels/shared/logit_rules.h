#pragma once

#include "kernels/shared/output_index.h"
#include "kernels/shared/selection.h"

// Bias, penalties and bans, in that order, on one tile of one row's logits.
namespace gorgon {

// A step's StepMasks on the device. Both are null in a step without any.
struct RowMasks {
  const int32_t* indices = nullptr;  // By sampled row.
  const uint32_t* words = nullptr;
  int words_each = 0;

  constexpr RowMasks from_row(int row) const {
    return {indices == nullptr ? nullptr : indices + row, words, words_each};
  }
  constexpr int32_t index(int row) const { return indices == nullptr ? kNoMask : indices[row]; }
  constexpr const uint32_t* of(int row) const {
    return index(row) < 0 ? nullptr : words + static_cast<int64_t>(index(row)) * words_each;
  }
};

struct LogitRules {
  const Slot& slot;
  const TokenRules& rules;
  OutputIndex index;
  RowHistory history;
  Range tokens;                    // The tile.
  float origin;                    // The repetition penalty scales a logit's distance from this.
  const uint32_t* mask = nullptr;  // The grammar's, over the whole vocabulary.

  struct Scratch {
    float logits[kVocabTile];
    uint32_t occurrences[kVocabTile];
  };

  GORGON_SHARED bool any() const {
    return slot.bias_count > 0 || penalizes(slot.sampler) || bans_end() || slot.bad_word_count > 0 ||
           slot.sampler.no_repeat_ngram_size > 0 || mask != nullptr;
  }

  // `raw` and the scratch both start at the tile's first token.
  template <class Team>
  GORGON_SHARED void apply(const Team& team, const float* raw, Scratch& scratch) const {
    for_each(team, tokens.size(), [&](int i) {
      scratch.logits[i] = raw[i];
      const TokenId token = tokens.begin + i;
      scratch.occurrences[i] = mask == nullptr || mask_allows(mask, token) ? 0 : kBannedMark;
      if (penalizes(slot.sampler)) scratch.occurrences[i] |= index.count(token);
    });
    team.sync();
    for_each(team, slot.bias_count, [&](int i) {
      const TokenBias entry = rules.biases[i];
      if (tokens.contains(entry.token)) scratch.logits[entry.token - tokens.begin] += entry.bias;
    });
    if (penalizes(slot.sampler)) count_occurrences(team, scratch.occurrences);
    mark_bans(team, scratch.occurrences);
    team.sync();
    for_each(team, tokens.size(), [&](int i) {
      if (scratch.occurrences[i] != 0)
        scratch.logits[i] = penalized(scratch.logits[i], scratch.occurrences[i]);
    });
    team.sync();
  }

 private:
  // An occurrence word holds these two marks above its count.
  static constexpr uint32_t kBannedMark = 1U << 31;
  static constexpr uint32_t kPromptMark = 1U << 30;

  GORGON_SHARED bool bans_end() const {
    return history.size() - slot.sampler.prompt_length < slot.sampler.min_tokens;
  }

  GORGON_SHARED float penalized(float logit, uint32_t occurrences) const {
    if ((occurrences & kBannedMark) != 0) return kBanned;
    const SamplerSettings& sampler = slot.sampler;
    logit -= origin;
    logit = origin + (logit < 0 ? logit * sampler.repetition_penalty : logit / sampler.repetition_penalty);
    const auto count = static_cast<float>(occurrences & ~kPromptMark);
    return count == 0 ? logit : logit - sampler.frequency_penalty * count - sampler.presence_penalty;
  }

  template <class Team>
  GORGON_SHARED void count_occurrences(const Team& team, uint32_t* occurrences) const {
    const int first_counted = slot.sampler.penalize_prompt ? 0 : slot.sampler.prompt_length;
    index.for_each_other(team, history.size(), [&](int position) {
      const TokenId token = history[position];
      if (!tokens.contains(token)) return;
      if (position >= first_counted) {
        team.atomic_add(&occurrences[token - tokens.begin], 1);
      } else {
        team.atomic_or(&occurrences[token - tokens.begin], kPromptMark);
      }
    });
  }

  // Bans the last of the `length` tokens word[start...] if the history ends with the others.
  template <class Team, class Word>
  GORGON_SHARED void ban_completion(const Team& team, const Word& word, int start, int length,
                                    uint32_t* occurrences) const {
    const TokenId last = word[start + length - 1];
    const int suffix = history.size() - (length - 1);
    if (!tokens.contains(last) || suffix < 0) return;
    for (int i = 0; i < length - 1; ++i) {
      if (word[start + i] != history[suffix + i]) return;
    }
    team.atomic_or(&occurrences[last - tokens.begin], kBannedMark);
  }

  template <class Team>
  GORGON_SHARED void mark_bans(const Team& team, uint32_t* occurrences) const {
    for_each(team, bans_end() ? slot.end_token_count : 0,
             [&](int i) { ban_completion(team, rules.end_tokens, i, 1, occurrences); });
    for_each(team, slot.bad_word_count, [&](int i) {
      const int start = rules.bad_word_starts[i];
      ban_completion(team, rules.bad_word_tokens, start, rules.bad_word_starts[i + 1] - start, occurrences);
    });
    const int ngram = slot.sampler.no_repeat_ngram_size;
    if (ngram == 0) return;
    const auto ban_repeat = [&](int last) {
      if (last >= ngram - 1) ban_completion(team, history, last - ngram + 1, ngram, occurrences);
    };
    index.for_each_other(team, history.size(), ban_repeat);
    index.for_each_ngram(team, history, ban_repeat);
  }
};

}  // namespace gorgon
