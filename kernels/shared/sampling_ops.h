#pragma once

#include "kernels/matrix.h"
#include "kernels/shared/logit_rules.h"
#include "kernels/shared/noise.h"

// From logits to the token that plain decoding would draw, at every sampled row.
namespace gorgon {

constexpr bool is_greedy(const SamplerSettings& sampler) {
  return sampler.temperature < 1e-5F || sampler.top_k == 1;
}

constexpr bool is_filtered(const SamplerSettings& sampler) {
  return !is_greedy(sampler) &&
         (sampler.top_k > 0 || sampler.top_p < 1 || sampler.top_p_decay < 1 || sampler.min_p > 0);
}

constexpr bool is_scored(const SamplerSettings& sampler) {
  return sampler.logprobs != kNoLogprobs || sampler.prompt_logprobs != kNoLogprobs;
}

// Otherwise each rank's winners are all that must be exchanged.
constexpr bool needs_whole_logits(const SamplerSettings& sampler) {
  return is_filtered(sampler) || is_scored(sampler) || sampler.acceptance == Acceptance::Typical;
}

// Puts the ranks' shares of some rows' logits side by side.
struct JoinShards {
  static constexpr int kThreads = 512;
  Matrix gathered;  // [rank, row]
  Matrix whole;
  int ranks = 0;
  int vocab_unit = 0;

  int teams() const { return gathered.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index) const {
    const Range tokens = split_range(whole.cols, vocab_unit, ranks, index / whole.rows);
    const auto* from = gathered.row<float>(index);
    float* to = whole.row<float>(index % whole.rows) + tokens.begin;
    for_each(team, tokens.size(), [&](int i) { to[i] = from[i]; });
  }
};

struct TileWinner {
  Candidate drawn;
  float best_logit;

  struct Merge {
    constexpr TileWinner operator()(TileWinner a, TileWinner b) const {
      return {Best{}(a.drawn, b.drawn), Max{}(a.best_logit, b.best_logit)};
    }
  };
};

// Applies the rules, and draws from each tile as if nothing were filtered.
struct DrawFromTiles {
  static constexpr int kThreads = 256;
  using Scratch = LogitRules::Scratch;
  SlotTable table;
  const SampledRow* sampled = nullptr;
  Matrix logits;  // A shard's or all.
  TokenId first_token = 0;
  int tiles = 0;
  Matrix processed;               // Optional: keeps the logits after the rules.
  TileWinner* winners = nullptr;  // [row, tile]
  RowMasks masks = {};

  int teams() const { return logits.rows * tiles; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    const SampledRow& row = sampled[index / tiles];
    if (row.known == 0) return;
    const Slot& slot = table.slot(row.slot);
    const Range cols = vocab_tile(index % tiles, logits.cols);
    const Range tokens{first_token + cols.begin, first_token + cols.end};

    const float* values = logits.row<float>(index / tiles) + cols.begin;
    // Beam search scales the logprobs of repeated tokens, not their logits, as Transformers does.
    const bool scales_logprobs = slot.sampler.score_processed && slot.sampler.repetition_penalty != 1;
    const float origin =
        scales_logprobs ? log_sum_exp(team, logits.row<float>(index / tiles), logits.cols) : 0;
    const LogitRules rules{
        slot,   table.rules(row.slot),  {table, row.slot}, {table.history(row.slot), row}, tokens,
        origin, masks.of(index / tiles)};
    if (rules.any()) {
      rules.apply(team, values, scratch);
      values = scratch.logits;
    }

    Candidate best = Candidate::none();
    // A NaN counts as infinity, which fails the row.
    for_each(team, tokens.size(), [&](int i) {
      best = Best{}(best, {values[i] < -kBanned ? values[i] : -kBanned, tokens.begin + i});
    });
    if (processed.data != nullptr) {
      float* kept = processed.row<float>(index / tiles) + cols.begin;
      for_each(team, tokens.size(), [&](int i) { kept[i] = values[i]; });
    }
    TileWinner winner{best, best.score};
    if (!is_greedy(slot.sampler)) {
      const float inverse_temperature = 1 / slot.sampler.temperature;
      winner.drawn = Noise(slot.sampler, row.length()).draw(team, tokens, [&](TokenId token) {
        return values[token - tokens.begin] * inverse_temperature;
      });
    }
    winner = team.reduce(winner, TileWinner::Merge{});
    if (team.leads()) winners[index] = winner;
  }
};

// A row's next-token distribution: softmax over the processed logits within `cutoff` steps of the best.
struct Distribution {
  GapScale scale;
  uint32_t cutoff;
  float log_mass;       // Only where something asks for probabilities.
  float typical_floor;  // Typical acceptance takes a draft whose logprob is above this.

  GORGON_SHARED float log_weight(float logit) const {
    return scale.steps(logit) <= cutoff ? -scale.nats(logit) : kBanned;
  }
  GORGON_SHARED float logprob(float logit) const { return log_weight(logit) - log_mass; }
};

// Merges the tiles' winners. Top-k, top-p and min-p keep the noise and only narrow the field, so the
// winner mostly stands.
struct ChooseTokens {
  static constexpr int kThreads = 1024;
  using Scratch = CutoffSearch;
  SlotTable table;
  const SampledRow* sampled = nullptr;
  int row_count = 0;
  const TileWinner* winners = nullptr;  // [part, row, tile]
  int parts = 1;
  int tiles = 0;
  Matrix processed;     // The whole vocabulary's, if any row needs it.
  Matrix draft_logits;  // The caller's.
  Outcome* outcomes = nullptr;
  Distribution* distributions = nullptr;

  int teams() const { return row_count; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& scratch) const {
    const SampledRow& row = sampled[index];
    if (row.known == 0) return;
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    TileWinner winner{Candidate::none(), kBanned};
    for_each(team, parts * tiles, [&](int i) {
      winner = TileWinner::Merge{}(winner, winners[(i / tiles * row_count + index) * tiles + i % tiles]);
    });
    winner = team.reduce(winner, TileWinner::Merge{});

    TokenId token = winner.drawn.id;
    Distribution distribution{{winner.best_logit, 1}, GapScale::kOutOfRange - 1, 0, 0};
    if (row.length() < sampler.prompt_length) {
      token = table.history(row.slot)[row.length()];
    } else if (winner.best_logit == -kBanned) {
      token = kNoToken;
    } else if (token != kNoToken && !is_greedy(sampler) &&
               (needs_whole_logits(sampler) || row.draft_logits_row >= 0)) {
      distribution.scale.inverse_temperature = 1 / sampler.temperature;
      token = refine(team, row, processed.row<float>(index), token, distribution, scratch);
    }
    if (team.leads()) {
      outcomes[index] = {token, 0};
      distributions[index] = distribution;
    }
  }

 private:
  template <class Team>
  GORGON_SHARED TokenId refine(const Team& team, const SampledRow& row, const float* logits,
                               TokenId unfiltered, Distribution& distribution, Scratch& scratch) const {
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    distribution.cutoff = find_cutoff(team, row, logits, distribution.scale, scratch);
    const bool judged = row.draft_logits_row >= 0;
    if (judged || sampler.acceptance == Acceptance::Typical || sampler.normalize_logprobs) {
      measure(team, logits, distribution);
    }
    TokenId token = unfiltered;
    if (distribution.log_weight(logits[token]) == kBanned) {
      const auto score_of = [&](TokenId other) {
        return distribution.log_weight(logits[other]) == kBanned
                   ? kBanned
                   : logits[other] * distribution.scale.inverse_temperature;
      };
      token = team.reduce(Noise(sampler, row.length()).draw(team, {0, processed.cols}, score_of), Best{}).id;
    }
    return judged ? judge(team, row, logits, distribution, token) : token;
  }

  template <class Team>
  GORGON_SHARED float decayed_top_p(const Team& team, const SampledRow& row) const {
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    if (sampler.top_p_decay == 1) return sampler.top_p;
    const RowHistory history{table.history(row.slot), row};
    const Slot& slot = table.slot(row.slot);
    const int unread = sampler.prompt_length + slot.indexed.size();
    int restart = Max{}(sampler.prompt_length, slot.indexed_restart);
    for_each(team, history.size() - unread, [&](int i) {
      if (history[unread + i] == sampler.top_p_reset_id) restart = unread + i + 1;
    });
    const int decays = history.size() - team.reduce(restart, Max{});
    if (decays == 0) return sampler.top_p;
    return Max{}(sampler.top_p * powf(sampler.top_p_decay, static_cast<float>(decays)), sampler.top_p_min);
  }

  template <class Team>
  GORGON_SHARED uint32_t find_cutoff(const Team& team, const SampledRow& row, const float* logits,
                                     GapScale scale, Scratch& search) const {
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    uint32_t cutoff = GapScale::kOutOfRange - 1;
    if (sampler.top_k > 0) {
      cutoff = search.find(
          team, logits, processed.cols, scale, cutoff, [](float) { return 1U; },
          [&](uint64_t) { return static_cast<uint64_t>(sampler.top_k); });
    }
    if (const float top_p = decayed_top_p(team, row); top_p < 1) {
      cutoff = search.find(
          team, logits, processed.cols, scale, cutoff,
          [&](float logit) {
            return static_cast<uint32_t>(rintf(expf(-scale.nats(logit)) * Scratch::kUnitMass));
          },
          [&](uint64_t total) { return static_cast<uint64_t>(ceil(static_cast<double>(total) * top_p)); });
    }
    if (sampler.min_p > 0) {
      const auto reach = static_cast<uint32_t>(-logf(sampler.min_p) * GapScale::kStepsPerNat);
      cutoff = reach < cutoff ? reach : cutoff;
    }
    return cutoff;
  }

  template <class Team>
  GORGON_SHARED void measure(const Team& team, const float* logits, Distribution& distribution) const {
    double mass = 0;
    double weighted_gaps = 0;
    for_each(team, processed.cols, [&](int token) {
      const float log_weight = distribution.log_weight(logits[token]);
      if (log_weight == kBanned) return;
      mass += expf(log_weight);
      weighted_gaps -= expf(log_weight) * log_weight;
    });
    mass = team.reduce(mass, Sum{});
    distribution.log_mass = logf(static_cast<float>(mass));
    const float entropy =
        static_cast<float>(team.reduce(weighted_gaps, Sum{}) / mass) + distribution.log_mass;
    // Medusa's own constants: p > min(0.09, 0.3 * exp(-entropy)).
    distribution.typical_floor = fminf(logf(0.09F), logf(0.3F) - entropy);
  }

  // Speculative sampling: keeps the caller's draft with probability p / q, else draws from max(p - q, 0).
  template <class Team>
  GORGON_SHARED TokenId judge(const Team& team, const SampledRow& row, const float* logits,
                              const Distribution& distribution, TokenId drawn) const {
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    const auto* proposal = draft_logits.row<float>(row.draft_logits_row);
    const float normalizer = log_sum_exp(team, proposal, processed.cols);
    const auto target = [&](TokenId token) { return expf(distribution.logprob(logits[token])); };
    const auto proposed = [&](TokenId token) { return expf(proposal[token] - normalizer); };

    const Noise noise(sampler, row.length());
    const TokenId draft = table.history(row.slot)[row.length()];
    const float bar = sampler.draft_threshold > 0 ? sampler.draft_threshold : noise.uniform();
    if (target(draft) > 0 && target(draft) >= bar * proposed(draft)) return draft;
    const auto residual = [&](TokenId token) {
      const float excess = target(token) - proposed(token);
      return excess > 0 && token != draft ? logf(excess) : kBanned;
    };
    const TokenId redrawn = team.reduce(noise.draw(team, {0, processed.cols}, residual), Best{}).id;
    return redrawn != kNoToken ? redrawn : drawn;
  }
};

struct RowScore {
  float logprob = 0;
  float raw_logprob = 0;
  TokenLogprob top[kMaxTopLogprobs];  // As many as were asked for, ended early by kNoToken.
};

// Logprobs, for the rows that were kept.
struct ScoreRows {
  static constexpr int kThreads = 1024;
  using Scratch = TopSelector<kThreads>;
  static_assert(kMaxTopLogprobs <= Scratch::kMostChosen);
  SlotTable table;
  const SampledRow* sampled = nullptr;
  const Outcome* outcomes = nullptr;
  const Distribution* distributions = nullptr;
  Matrix raw;
  Matrix processed;
  RowScore* scores = nullptr;

  int teams() const { return raw.rows; }

  template <class Team>
  GORGON_SHARED void run(const Team& team, int index, Scratch& selector) const {
    const SampledRow& row = sampled[index];
    if (row.known == 0 || outcomes[index].kept == 0) return;
    const SamplerSettings& sampler = table.slot(row.slot).sampler;
    if (!is_scored(sampler)) return;
    const bool in_prompt = row.length() < sampler.prompt_length;
    const bool normalized = !in_prompt && sampler.normalize_logprobs;
    const float* logits =
        (normalized || (!in_prompt && sampler.score_processed) ? processed : raw).row<float>(index);
    const float normalizer = log_sum_exp(team, raw.row<float>(index), raw.cols);
    const Distribution distribution = distributions[index];
    const TokenId chosen = outcomes[index].token;
    const auto logprob = [&](TokenId token) {
      if (!normalized) return logits[token] - normalizer;
      if (is_greedy(sampler)) return token == chosen ? 0 : kBanned;
      return distribution.logprob(logits[token]);
    };

    RowScore& score = scores[index];
    const int alternatives = in_prompt ? sampler.prompt_logprobs : sampler.logprobs;
    if (team.leads()) {
      score.logprob = chosen == kNoToken ? kBanned : logprob(chosen);
      score.raw_logprob = chosen == kNoToken ? kBanned : raw.row<float>(index)[chosen] - normalizer;
      if (alternatives < kMaxTopLogprobs) score.top[alternatives > 0 ? alternatives : 0] = {};
    }
    if (alternatives <= 0) return;
    selector.select(
        team, raw.cols, alternatives,
        [&](TokenId token) {
          return Candidate{logits[token], token};
        },
        [&](int rank, Candidate best) {
          const float value = best.id == kNoToken ? kBanned : logprob(best.id);
          score.top[rank] = {value == kBanned ? kNoToken : best.id, value};
        });
  }
};

}  // namespace gorgon
