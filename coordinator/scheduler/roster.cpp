#include "coordinator/scheduler/roster.h"

#include <algorithm>

namespace gorgon {
namespace {

// Age alone is no reason to take anything from a sequence that runs.
bool gives_way(const Sequence& holder, const Sequence& claimant) {
  return holder.party() != claimant.party() &&
         std::pair(holder.prepared.params.priority, holder.standing) >
             std::pair(claimant.prepared.params.priority, claimant.standing);
}

}  // namespace

Roster::Roster(const StepLimits& limits, bool prefix_cache)
    : limits_(limits), prefix_cache_(prefix_cache), pool_(limits.page_count), seats_(limits.slot_count) {
  for (int slot = limits.slot_count - 1; slot >= 0; --slot) free_slots_.push_back(SlotId{slot});
}

template <class Change>
void Roster::change_party(const Sequence& sequence, Change change) {
  Party& party = parties_[sequence.party()];
  if (!party.waiting.empty()) line_.erase(*party.waiting.begin());
  change(party);
  if (!party.waiting.empty()) {
    Sequence* first = *party.waiting.begin();
    first->standing = party.active;
    line_.insert(first);
  } else if (party.active == 0) {
    parties_.erase(sequence.party());
  }
}

const std::vector<Sequence*>& Roster::active() {
  if (!std::exchange(ranks_are_stale_, false)) return ranked_;
  std::map<PartyId, int> counted;
  ranked_.assign(active_.begin(), active_.end());
  for (Sequence* sequence : ranked_) sequence->standing = counted[sequence->party()]++;
  if (counted.size() > 1) std::ranges::sort(ranked_, ByPriority{});
  return ranked_;
}

void Roster::enqueue(Sequence& sequence) {
  change_party(sequence, [&](Party& party) { party.waiting.insert(&sequence); });
}

void Roster::fork(Sequence& child, const Sequence& parent) {
  child.last_step = parent.last_step;  // Or each round of beams would seem to have waited longest.
  const int shared = child.length() - 1;
  if (parent.kv_length < shared) {
    enqueue(child);  // The parent was preempted.
    return;
  }
  child.pages.share(parent.pages, shared);
  child.kv_length = child.kv_bound = shared;
  activate(child);
}

bool Roster::try_start(Sequence& sequence) {
  if (!has_free_slot() || !adopt_pages(sequence, 0)) return false;
  start(sequence);
  return true;
}

bool Roster::may_push_in(const Sequence& sequence) {
  const std::vector<Sequence*>& ranked = active();
  for (auto other = ranked.rbegin(); other != ranked.rend() && ByPriority{}(&sequence, *other); ++other) {
    if (gives_way(**other, sequence)) return true;
  }
  return false;
}

bool Roster::push_in(Sequence& sequence, int promised_rows) {
  if (!has_free_slot() && seat_to_take(sequence) == nullptr) return false;
  while (!adopt_pages(sequence, pages_for(promised_rows))) {
    if (active().empty() || !gives_way(*active().back(), sequence)) return false;
    preempt_last();
  }
  start(sequence);
  return true;
}

// Gives the sequence its cached prefix, if the rest of it would fit too.
bool Roster::adopt_pages(Sequence& sequence, int promised_pages) {
  // The cache holds no logits, so each position that needs them is computed.
  const int cached = sequence.pages.adopt_prefix(std::span(sequence.tokens).first(sequence.first_sampled()));
  sequence.pages.drop_behind_window(cached);
  // A spare page for each of the others that can run, or the newcomer would soon be preempted again.
  const int spare = std::min(static_cast<int>(active_.size()), limits_.slot_count) + promised_pages;
  if (pool_.available() + sequence.pages.held() <
      sequence.prepared.window.working_pages(sequence.known_length()) + spare) {
    sequence.pages.clear();
    return false;
  }
  sequence.kv_length = sequence.kv_bound = cached;
  return true;
}

void Roster::start(Sequence& sequence) {
  seat(sequence);
  change_party(sequence, [&](Party& party) { party.waiting.erase(&sequence); });
  activate(sequence);
}

// Null if none of the slots' holders must give way.
Sequence* Roster::seat_to_take(const Sequence& claimant) {
  active();
  Sequence* last = nullptr;
  for (const Seat& seat : seats_) {
    if (gives_way(*seat.holder, claimant) && (last == nullptr || ByPriority{}(last, seat.holder)))
      last = seat.holder;
  }
  return last;
}

bool Roster::seat(Sequence& sequence) {
  if (sequence.slot) return true;
  if (!has_free_slot()) {
    Sequence* holder = seat_to_take(sequence);
    if (holder == nullptr) return false;
    unseat(*holder);
  }
  const SlotId slot = free_slots_.back();
  free_slots_.pop_back();
  seats_[static_cast<size_t>(slot)].holder = &sequence;
  sequence.slot = slot;
  return true;
}

void Roster::unseat(Sequence& sequence) {
  if (!sequence.slot) return;
  Seat& seat = seats_[static_cast<size_t>(*sequence.slot)];
  seat = {.serial = seat.serial + 1};
  free_slots_.push_back(*sequence.slot);
  sequence.slot.reset();
  sequence.admitted = false;
  sequence.draft_nodes = 1;
  sequence.draws_in_flight = 0;
  sequence.kv_bound = sequence.kv_length;
  sequence.pages.resend_all();
}

void Roster::preempt_last() {
  Sequence& victim = *active().back();
  remove(victim);
  ranked_.pop_back();  // No other's standing has changed.
  ranks_are_stale_ = false;
  if (!victim.next_tokens) enqueue(victim);
  ++preemptions_;
}

void Roster::remove(Sequence& sequence) {
  if (active_.erase(&sequence) > 0) {
    ranks_are_stale_ = true;
    if (--sequence.group.active_sequences == 0) --running_requests_;
    change_party(sequence, [](Party& party) { --party.active; });
  } else {
    change_party(sequence, [&](Party& party) { party.waiting.erase(&sequence); });
  }
  unseat(sequence);
  sequence.pages.clear();
  sequence.kv_length = sequence.kv_bound = 0;
}

void Roster::settle(Sequence& sequence) {
  if (prefix_cache_) sequence.pages.publish(std::span(sequence.tokens).first(sequence.kv_length));
  sequence.pages.drop_behind_window(sequence.kv_length);
}

Lease Roster::lease(const Sequence& sequence) const {
  const SlotId slot = sequence.slot.value();
  return {slot, seats_[static_cast<size_t>(slot)].serial};
}

Sequence* Roster::holder(Lease lease) const {
  const Seat& seat = seats_[static_cast<size_t>(lease.slot)];
  return seat.serial == lease.serial ? seat.holder : nullptr;
}

void Roster::activate(Sequence& sequence) {
  active_.insert(&sequence);
  ranks_are_stale_ = true;
  if (sequence.group.active_sequences++ == 0) ++running_requests_;
  change_party(sequence, [](Party& party) { ++party.active; });
}

}  // namespace gorgon
