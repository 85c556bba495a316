#pragma once

#include <map>
#include <set>
#include <vector>

#include "coordinator/scheduler/sequence.h"

namespace gorgon {

// One tenancy of a slot. A result is dropped if its lease has ended since its step was planned.
struct Lease {
  SlotId slot{};
  uint64_t serial = 0;
};

// Which sequences hold pages and slots, and which wait for them.
// What is given up can be handed out at once: steps run in order, so a step in flight that still uses a
// page or a slot is over before the next owner's first step starts.
class Roster {
 public:
  Roster(const StepLimits& limits, bool prefix_cache);

  PagePool& pool() { return pool_; }
  const PagePool& pool() const { return pool_; }

  // By priority. A fork may be here without a slot, since it holds its parent's pages.
  const std::vector<Sequence*>& active();
  Sequence* next_waiting() const { return line_.empty() ? nullptr : *line_.begin(); }
  int running_requests() const { return running_requests_; }
  bool has_free_slot() const { return !free_slots_.empty(); }
  int64_t preemptions() const { return preemptions_; }

  void enqueue(Sequence& sequence);

  // Adds a sequence that shares all of its tokens but the last with `parent`.
  void fork(Sequence& child, const Sequence& parent);

  // Gives a waiting sequence a slot and its cached prefix, if the rest of it would fit too.
  bool try_start(Sequence& sequence);

  // Whether an active sequence of another party must give way to this one.
  bool may_push_in(const Sequence& sequence);

  // Like try_start(), but it takes the slot and the pages from those that must give way. `promised_rows` are
  // still to be reserved by those ahead.
  bool push_in(Sequence& sequence, int promised_rows);

  // Whether the sequence has a slot afterwards. One that loses its slot to it keeps its pages.
  bool seat(Sequence& sequence);
  void unseat(Sequence& sequence);

  // Takes everything from the last active sequence. It will compute its KV again.
  void preempt_last();

  void remove(Sequence& sequence);

  // After its KV has grown: offers full pages to the cache, and gives up those behind the window.
  void settle(Sequence& sequence);

  Lease lease(const Sequence& sequence) const;
  Sequence* holder(Lease lease) const;

 private:
  struct Seat {
    Sequence* holder = nullptr;
    uint64_t serial = 0;
  };

  struct Party {
    int active = 0;
    std::set<Sequence*, ByAge> waiting;
  };

  bool adopt_pages(Sequence& sequence, int promised_pages);
  void start(Sequence& sequence);
  void activate(Sequence& sequence);
  Sequence* seat_to_take(const Sequence& claimant);
  // Applies `change` to the sequence's party, and keeps that party's place in the line.
  template <class Change>
  void change_party(const Sequence& sequence, Change change);

  const StepLimits& limits_;
  bool prefix_cache_;
  PagePool pool_;
  std::vector<Seat> seats_;
  std::vector<SlotId> free_slots_;
  std::map<PartyId, Party> parties_;
  std::set<Sequence*, ByPriority> line_;  // The first waiting sequence of each party.
  std::set<Sequence*, ByAge> active_;
  std::vector<Sequence*> ranked_;  // The same by priority, unless it is stale.
  bool ranks_are_stale_ = false;
  int running_requests_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace gorgon
