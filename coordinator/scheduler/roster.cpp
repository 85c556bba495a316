#include "coordinator/scheduler/roster.h"

#include <algorithm>

namespace gorgon {

Roster::Roster(const StepLimits& limits, bool prefix_cache)
    : limits_(limits), prefix_cache_(prefix_cache), pool_(limits.page_count), seats_(limits.slot_count) {
  for (int slot = limits.slot_count - 1; slot >= 0; --slot) free_slots_.push_back(SlotId{slot});
}

void Roster::enqueue(Sequence& sequence) { waiting_.insert(&sequence); }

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
  if (!has_free_slot()) return false;
  // The cache holds no logits, so each position that needs them is computed.
  const int cached = sequence.pages.adopt_prefix(std::span(sequence.tokens).first(sequence.first_sampled()));
  sequence.pages.drop_behind_window(limits_, cached);
  // A spare page for each of the others, or the newcomer would soon be preempted again.
  const int spare = static_cast<int>(active_.size());
  if (pool_.available() + sequence.pages.held() < working_pages(limits_, sequence.known_length()) + spare) {
    sequence.pages.clear();
    return false;
  }
  sequence.kv_length = sequence.kv_bound = cached;
  waiting_.erase(&sequence);
  activate(sequence);
  return seat(sequence);
}

bool Roster::seat(Sequence& sequence) {
  if (sequence.slot) return true;
  if (!has_free_slot()) return false;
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
  sequence.pages.resend_all();
}

void Roster::preempt_youngest() {
  Sequence& victim = *active_.back();
  remove(victim);
  if (!victim.next_tokens) enqueue(victim);
  ++preemptions_;
}

void Roster::remove(Sequence& sequence) {
  const auto place = std::ranges::lower_bound(active_, &sequence, ByPriority{});
  if (place != active_.end() && *place == &sequence) {
    active_.erase(place);
  } else {
    waiting_.erase(&sequence);
  }
  unseat(sequence);
  sequence.pages.clear();
  sequence.kv_length = sequence.kv_bound = 0;
}

void Roster::settle(Sequence& sequence) {
  if (prefix_cache_) sequence.pages.publish(std::span(sequence.tokens).first(sequence.kv_length));
  sequence.pages.drop_behind_window(limits_, sequence.kv_length);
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
  active_.insert(std::ranges::upper_bound(active_, &sequence, ByPriority{}), &sequence);
}

}  // namespace gorgon
