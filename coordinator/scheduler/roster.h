#pragma once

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
  const std::vector<Sequence*>& active() const { return active_; }
  Sequence* next_waiting() const { return waiting_.empty() ? nullptr : *waiting_.begin(); }
  bool has_free_slot() const { return !free_slots_.empty(); }
  int64_t preemptions() const { return preemptions_; }

  void enqueue(Sequence& sequence);

  // Adds a sequence that shares all of its tokens but the last with `parent`.
  void fork(Sequence& child, const Sequence& parent);

  // Gives a waiting sequence a slot and its cached prefix, if the rest of it would fit too.
  bool try_start(Sequence& sequence);

  // Whether the sequence has a slot afterwards.
  bool seat(Sequence& sequence);
  void unseat(Sequence& sequence);

  // Takes everything from the last active sequence. It will compute its KV again.
  void preempt_youngest();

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

  void activate(Sequence& sequence);

  const StepLimits& limits_;
  bool prefix_cache_;
  PagePool pool_;
  std::vector<Seat> seats_;
  std::vector<SlotId> free_slots_;
  std::vector<Sequence*> active_;
  std::set<Sequence*, ByPriority> waiting_;
  int64_t preemptions_ = 0;
};

}  // namespace gorgon
