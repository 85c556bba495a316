#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "coordinator/request/prepared_request.h"
#include "coordinator/scheduler/acceptance_estimate.h"
#include "coordinator/scheduler/beam_search.h"
#include "coordinator/scheduler/page_table.h"
#include "coordinator/service.h"

namespace gorgon {

struct Group;
struct Guidance;

// The requests of one call that have one priority.
using PartyId = std::pair<int, CallId>;

// One choice of a request, or one beam for one round.
struct Sequence {
  Sequence(Group& owner, int choice, std::vector<TokenId> known_tokens, PagePool& pool);

  Group& group;
  const PreparedRequest& prepared;
  int index;
  std::vector<TokenId> tokens;  // Confirmed: the prompt, then the output.
  // The caller's drafts, or a grammar's opening: what is left of them to verify, right after `tokens`.
  std::span<const TokenId> given_drafts;

  PageTable pages;
  int kv_length = 0;  // Positions whose KV is confirmed.
  int kv_bound = 0;   // The most that this can be once the steps in flight have run.

  std::optional<SlotId> slot;
  bool admitted = false;    // Whether the slot's tokens are this sequence's.
  int draft_nodes = 1;      // In the slot's draft, with the root.
  int draws_in_flight = 0;  // Steps that will each give at least one token.
  int64_t last_step = 0;
  int standing = 0;  // How many of its party's active sequences come before it.
  DraftLuck luck;
  bool passed_over = false;  // In the latest plan, luckier sequences got the rows for drafts.

  // Under a grammar, from its first draw on.
  std::shared_ptr<Guidance> guidance;
  std::vector<DraftNode> draft;
  int maskless_drafts = 0;  // In the latest step, so many of the last given drafts may not be accepted.

  // A beam that has run, and waits for the others of its round.
  std::optional<std::vector<TokenLogprob>> next_tokens;

  PartyId party() const { return {prepared.params.priority, prepared.call}; }
  int length() const { return static_cast<int>(tokens.size()); }
  int drafts_left() const { return static_cast<int>(given_drafts.size()); }
  int known_length() const { return length() + drafts_left(); }
  int output_length() const { return length() - prepared.prompt_length(); }

  // The first position whose logits are still wanted: of the prompt if it is being scored, else the last.
  int first_sampled() const;

  // Whether only a tree is left to run, as opposed to a chain of known tokens.
  bool is_decoding() const { return given_drafts.empty() && kv_bound >= length() - 1; }

  // Whether it gets drafts.
  bool speculates() const;
  // That its tree can use, rounded up to a size that the steps' graphs share.
  int most_rows() const;

  // False while the next step depends on a result, or may not be needed.
  bool is_runnable() const;

  // False if some token is sure not to be banned next.
  bool may_ban_all(int vocab_size) const;

  Admission admission() const;
};

struct ByAge {
  bool operator()(const Sequence* left, const Sequence* right) const;
};

// Who is served first and preempted last: by priority, then standing, then age. So every call's first
// sequence comes before any call's second.
struct ByPriority {
  bool operator()(const Sequence* left, const Sequence* right) const;
};

// A request's sequences, and what they share.
struct Group {
  RequestId id{};
  std::shared_ptr<const PreparedRequest> prepared;
  std::vector<std::unique_ptr<Sequence>> sequences;  // By index; null once finished.
  std::unique_ptr<BeamSearch> beams;
  int open_choices = 0;
  int active_sequences = 0;
  bool started = false;

  std::vector<TokenScore> prompt_scores;  // Until the first update takes them.
  int unscored = 0;                       // Prompt tokens that still lack a score.

  Usage usage;
  int64_t last_counted_step = 0;
  int64_t last_update_round = 0;
  size_t update_index = 0;  // Of that round's update among the events.
};

}  // namespace gorgon
