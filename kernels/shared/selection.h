#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "core/ids.h"
#include "kernels/shared/team.h"

// Order statistics for teams. No result depends on how threads are scheduled.
namespace gorgon {

inline constexpr float kBanned = -std::numeric_limits<float>::infinity();

// The vocabulary is cut into tiles, each of which a team reduces to a few candidates.
inline constexpr int kVocabTile = 4096;

constexpr Range vocab_tile(int tile, int cols) {
  return {tile * kVocabTile, (tile + 1) * kVocabTile < cols ? (tile + 1) * kVocabTile : cols};
}

// No initializers, so that it can live in a team's scratch.
struct Candidate {
  float score;
  int32_t id;

  static constexpr Candidate none() { return {kBanned, kNoToken}; }
  // Ties go to the lower id. A banned or NaN score does not even beat none().
  constexpr bool beats(Candidate other) const {
    return score == other.score ? id < other.id : score > other.score;
  }
};

struct Best {
  constexpr Candidate operator()(Candidate a, Candidate b) const { return b.beats(a) ? b : a; }
};

template <class Team>
GORGON_SHARED float log_sum_exp(const Team& team, const float* values, int count) {
  float largest = kBanned;
  for_each(team, count, [&](int i) { largest = Max{}(largest, values[i]); });
  largest = team.reduce(largest, Max{});
  double sum = 0;
  for_each(team, count, [&](int i) { sum += expf(values[i] - largest); });
  return largest + logf(static_cast<float>(team.reduce(sum, Sum{})));
}

// Calls emit(rank, candidate), on any thread, for the `k` best of candidate_at(0 .. count). Ids must differ.
// The kth best of some groups' winners is a floor that few candidates reach, and only those are ranked.
template <int kLanes>
class TopSelector {
 public:
  static constexpr int kMostChosen = 64;  // The largest k.

  template <class Team, class CandidateAt, class Emit>
  GORGON_SHARED void select(const Team& team, int count, int k, CandidateAt candidate_at, Emit emit) {
    const int kept = count <= kRankedAtOnce ? keep_all(team, count, candidate_at)
                                            : keep_likeliest(team, count, k, candidate_at);
    for_each(team, kept > k ? kept : k, [&](int i) {
      const int rank = i < kept ? rank_of(i, kept) : i;
      if (rank < k) emit(rank, i < kept && kept_[i] != kNone ? candidate_of(kept_[i]) : Candidate::none());
    });
    team.sync();
  }

 private:
  static constexpr int kRoom = 4 * kMostChosen;
  static constexpr int kRankedAtOnce = 128;  // So few take longer to sift than to rank.
  static_assert(kLanes % (2 * kMostChosen) == 0);

  // Orders candidates as beats() does, in one integer comparison.
  using Key = uint64_t;
  static constexpr Key kNone = 0;
  static constexpr uint32_t kSign = 1U << 31;

  struct Lane {
    Key first;
    Key second;
  };

  static GORGON_SHARED Key key_of(Candidate candidate) {
    const auto bits = std::bit_cast<uint32_t>(candidate.score + 0.0F);  // Minus zero becomes zero.
    const uint32_t ordered = (bits & kSign) != 0 ? ~bits : bits | kSign;
    return candidate.score > kBanned ? Key{ordered} << 32 | ~static_cast<uint32_t>(candidate.id) : kNone;
  }

  static GORGON_SHARED Candidate candidate_of(Key key) {
    const auto ordered = static_cast<uint32_t>(key >> 32);
    return {std::bit_cast<float>((ordered & kSign) != 0 ? ordered ^ kSign : ~ordered),
            static_cast<int32_t>(~key)};
  }

  GORGON_SHARED int rank_of(int index, int kept) const {
    const Key key = kept_[index];
    int rank = 0;
    GORGON_UNROLL(8)
    for (int other = 0; other < kept; ++other) rank += kept_[other] + (other < index ? 1 : 0) > key ? 1 : 0;
    return rank;
  }

  template <class Team, class CandidateAt>
  GORGON_SHARED int keep_all(const Team& team, int count, CandidateAt candidate_at) {
    for_each(team, count, [&](int i) { kept_[i] = key_of(candidate_at(i)); });
    team.sync();
    return count;
  }

  template <class Team, class CandidateAt>
  GORGON_SHARED int keep_likeliest(const Team& team, int count, int k, CandidateAt candidate_at) {
    const auto scan = [&](int lane, auto visit) {
      GORGON_UNROLL(4)
      for (int i = lane; i < count; i += kLanes) visit(key_of(candidate_at(i)));
    };
    if (team.leads()) floor_ = kNone + 1;
    for_each(team, kLanes, [&](int lane) {
      Lane best{kNone, kNone};
      scan(lane, [&](Key key) {
        if (key > best.second) best = key > best.first ? Lane{key, best.first} : Lane{best.first, key};
      });
      lanes_[lane] = best;
    });
    int kept = keep_winners(team, k <= 16 ? 32 : 2 * kMostChosen);
    // Ids do repeat in `bench --share-of`. Then the floor may stop rising.
    for (Key floor = kNone; raise_floor(team, kept, k) > floor;) {
      floor = floor_;
      const auto keep = [&](Key key) {
        if (key < floor) return;
        const uint32_t place = team.atomic_add(&offered_, 1);
        if (place < kRoom) kept_[place] = key;
      };
      for_each(team, kLanes,
               [&](int lane) { lanes_[lane].second < floor ? keep(lanes_[lane].first) : scan(lane, keep); });
      team.sync();
      kept = offered_ < kRoom ? static_cast<int>(offered_) : kRoom;
      if (offered_ <= kRoom) break;
    }
    return kept;
  }

  template <class Team>
  GORGON_SHARED int keep_winners(const Team& team, int groups) {
    team.sync();
    for_each(team, groups, [&](int group) {
      Key winner = kNone;
      for (int lane = group; lane < kLanes; lane += groups) winner = Max{}(winner, lanes_[lane].first);
      kept_[group] = winner;
    });
    return groups;
  }

  // To the kth best that is kept, if there is one.
  template <class Team>
  GORGON_SHARED Key raise_floor(const Team& team, int kept, int k) {
    team.sync();
    if (team.leads()) offered_ = 0;
    for_each(team, kept, [&](int i) {
      if (kept_[i] != kNone && rank_of(i, kept) == k - 1) floor_ = kept_[i];
    });
    team.sync();
    return floor_;
  }

  Lane lanes_[kLanes];  // The best two of each.
  Key kept_[kRoom];
  Key floor_;
  uint32_t offered_;
};

// A logit's distance below the best one, after temperature, in steps of 2^-19. Logits closer than
// that count as tied, and nothing past the range could ever be drawn.
struct GapScale {
  static constexpr int kBits = 24;
  static constexpr uint32_t kOutOfRange = 1U << kBits;
  static constexpr float kStepsPerNat = 0x1p19F;

  float best_logit;
  float inverse_temperature;

  GORGON_SHARED float nats(float logit) const { return (best_logit - logit) * inverse_temperature; }
  GORGON_SHARED uint32_t steps(float logit) const {
    const float scaled = nats(logit) * kStepsPerNat;
    return scaled < static_cast<float>(kOutOfRange) ? static_cast<uint32_t>(scaled) : kOutOfRange;
  }
};

// Finds how far below the best logit a set must reach to hold a given weight, by two passes of radix
// selection. Weights are integers, so their sums do not depend on the order of the atomic additions.
struct CutoffSearch {
  static constexpr int kDigitBits = GapScale::kBits / 2;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kGroup = 64;
  // A weight is added in two halves, so that this many fit 32-bit counters.
  static constexpr int kMaxCount = (1 << 19) - 1;
  static constexpr int kHalfBits = 13;
  static constexpr float kUnitMass = 0x1p26F;

  uint32_t high[kBins];
  uint32_t low[kBins];
  uint64_t groups[kBins / kGroup];

  // Considers the logits within `limit` steps. target_of(total weight) is the weight to reach.
  template <class Team, class WeightOf, class TargetOf>
  GORGON_SHARED uint32_t find(const Team& team, const float* logits, int count, GapScale scale,
                              uint32_t limit, WeightOf weight_of, TargetOf target_of) {
    uint64_t missing = 0;
    uint32_t prefix = 0;
    for (int shift = kDigitBits; shift >= 0; shift -= kDigitBits) {
      team.sync();
      for_each(team, kBins, [&](int bin) { high[bin] = low[bin] = 0; });
      team.sync();
      for_each(team, count, [&](int i) {
        const uint32_t steps = scale.steps(logits[i]);
        if (steps > limit || steps >> (shift + kDigitBits) != prefix) return;
        const uint32_t weight = weight_of(logits[i]);
        const uint32_t bin = steps >> shift & (kBins - 1);
        if (weight >> kHalfBits != 0) team.atomic_add(&high[bin], weight >> kHalfBits);
        if (weight != 0) team.atomic_add(&low[bin], weight & ((1U << kHalfBits) - 1));
      });
      const uint64_t total = sum_groups(team);
      if (shift != 0) missing = target_of(total);
      if (missing > total) return limit;
      prefix = prefix << kDigitBits | bin_reaching(missing);
    }
    return prefix;
  }

 private:
  GORGON_SHARED uint64_t bin_weight(int bin) const { return (uint64_t{high[bin]} << kHalfBits) + low[bin]; }

  template <class Team>
  GORGON_SHARED uint64_t sum_groups(const Team& team) {
    team.sync();
    uint64_t total = 0;
    for_each(team, kBins / kGroup, [&](int group) {
      uint64_t sum = 0;
      // Each thread starts at another bank of shared memory.
      for (int i = 0; i < kGroup; ++i) sum += bin_weight(group * kGroup + (i + group) % kGroup);
      groups[group] = sum;
      total += sum;
    });
    return team.reduce(total, Sum{});
  }

  // Also takes the weight of the earlier bins from `missing`.
  GORGON_SHARED int bin_reaching(uint64_t& missing) const {
    int group = 0;
    while (groups[group] < missing) missing -= groups[group++];
    int bin = group * kGroup;
    while (bin_weight(bin) < missing) missing -= bin_weight(bin++);
    return bin;
  }
};

}  // namespace gorgon
