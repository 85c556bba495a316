#pragma once

#include "kernels/shared/slot_table.h"
#include "kernels/shared/team.h"

namespace gorgon {

// What the options that look back need of one slot's output, kept up as that grows. Under an attention
// window, reading all of the output for every row would soon outweigh the model. Without one it never does,
// so the table has no index. Whatever lies outside `Slot::indexed` is read from the history.
class OutputIndex {
 public:
  // The n-grams that begin alike are dealt into this many buckets, which a team walks side by side.
  static constexpr int kLanes = 64;

  static constexpr int64_t bucket_count(int64_t positions) { return positions / 4 + kLanes; }
  static constexpr int64_t words_per_slot(int vocab_size, int64_t positions) {
    return vocab_size + bucket_count(positions) + positions;
  }

  constexpr OutputIndex(const SlotTable& table, SlotId id)
      : slot_(table.slot(id)),
        history_(table.history(id)),
        vocab_size_(table.vocab_size),
        bucket_count_(static_cast<int>(bucket_count(table.positions))),
        words_(table.output_indices == nullptr
                   ? nullptr
                   : table.output_indices +
                         static_cast<int>(id) * words_per_slot(table.vocab_size, table.positions)) {}

  // How often the token is among the indexed ones, for a slot with penalties.
  constexpr uint32_t count(TokenId token) const { return slot_.indexed.size() > 0 ? words_[token] : 0; }

  // Calls visit(position) for each position below `length` that is not indexed.
  template <class Team, class Visit>
  GORGON_SHARED void for_each_other(const Team& team, int length, Visit visit) const {
    const Range indexed = slot_.indexed;
    for_each(team, length - indexed.size(),
             [&](int i) { visit(i < indexed.begin ? i : i + indexed.size()); });
  }

  // Calls visit(last position) for each indexed n-gram that may begin as the row's history ends.
  template <class Team, class Visit>
  GORGON_SHARED void for_each_ngram(const Team& team, const RowHistory& history, Visit visit) const {
    if (slot_.indexed.size() == 0 || history.size() < ngram_size() - 1) return;
    const uint32_t opening = hash_before(history, history.size());
    for_each(team, kLanes, [&](int lane) {
      for (int position = bucket(opening, lane); position != kNone; position = earlier(position))
        visit(position);
    });
  }

  // After the slot has gained tokens. All of the team must have seen them.
  template <class Team>
  GORGON_SHARED void catch_up(const Team& team) const {
    const SamplerSettings& sampler = slot_.sampler;
    // Beams start anew in each round.
    if (words_ == nullptr || sampler.score_processed) return;
    if (!penalizes(sampler) && ngram_size() == 0 && sampler.top_p_decay == 1) return;
    if (slot_.indexed.size() == 0) {
      for_each(team, penalizes(sampler) ? vocab_size_ : 0, [&](int token) { words_[token] = 0; });
      for_each(team, ngram_size() > 0 ? bucket_count_ : 0, [&](int i) { words_[vocab_size_ + i] = kNone; });
    }
    team.sync();
    if (!team.leads()) return;
    int end = sampler.prompt_length + slot_.indexed.size();
    for (const int most = end + kMostPerStep; end < slot_.token_count && end < most; ++end) add(end);
    slot_.indexed = {sampler.prompt_length, end};
  }

 private:
  static constexpr int32_t kNone = -1;
  static constexpr int kMostPerStep = 4 * kMaxStepTokens;  // One thread adds them, also after a preemption.

  constexpr int ngram_size() const { return slot_.sampler.no_repeat_ngram_size; }
  constexpr int32_t& bucket(uint32_t opening, int lane) const {
    return words_[vocab_size_ + (opening + lane) % bucket_count_];
  }
  constexpr int32_t& earlier(int position) const { return words_[vocab_size_ + bucket_count_ + position]; }

  template <class History>
  constexpr uint32_t hash_before(const History& history, int position) const {
    uint32_t hash = 0;
    for (int i = position - ngram_size() + 1; i < position; ++i)
      hash = (hash + history[i]) * 0x9E3779B1U + (hash >> 15);
    return hash;
  }

  constexpr void add(int position) const {
    const TokenId token = history_[position];
    if (penalizes(slot_.sampler)) ++words_[token];
    if (token == slot_.sampler.top_p_reset_id) slot_.indexed_restart = position + 1;
    if (ngram_size() == 0 || position < ngram_size() - 1) return;
    int32_t& latest = bucket(hash_before(history_, position), token % kLanes);
    earlier(position) = latest;
    latest = position;
  }

  Slot& slot_;
  const TokenId* history_;
  int vocab_size_;
  int bucket_count_;
  int32_t*
      words_;  // Each token's count; each bucket's latest n-gram; each n-gram's predecessor in its bucket.
};

}  // namespace gorgon
