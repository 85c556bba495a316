#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "coordinator/scheduler/step_masker.h"

namespace gorgon {

// What one step gave one request. It has no text, and its usage counts no completion tokens.
struct RequestUpdate {
  RequestId id{};
  Update update;
  // The choices that caused its error. The others run on, as a stop string may have come first.
  std::vector<int> failed_choices;
};

struct SchedulerEvents {
  std::vector<RequestId> started;
  std::vector<RequestUpdate> updates;

  bool empty() const { return started.empty() && updates.empty(); }
};

// Decides what runs in each step. Plans go out and results come in: it has no model, and no thread or clock
// but those that make a grammar's masks.
class Scheduler {
 public:
  // The runner must outlive the scheduler, which uses it only here, to time some steps.
  Scheduler(StepRunner& runner, const EngineOptions& options);

  // Ids must rise with the time of arrival.
  void add(RequestId id, std::shared_ptr<const PreparedRequest> prepared);

  // These two report nothing, and do nothing if the request or choice has ended.
  void cancel(RequestId id);
  void stop_choice(RequestId id, int index);

  void clear_prefix_cache() { roster_.pool().clear_cache(); }

  // Nothing, if all that could run waits for a result.
  std::optional<StepPlan> plan();

  // After a masked plan, no other can be made until masks() is called, once all earlier steps are retired.
  // That may end answers whose rest is forced.
  bool awaits_masks() const { return !in_flight_.empty() && in_flight_.back().awaits_masks; }
  StepMasks masks();

  // Takes the result of the oldest plan.
  void retire(StepResult result);

  SchedulerEvents take_events();

  int steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  bool is_idle() const { return groups_.empty() && in_flight_.empty(); }
  SchedulerStats stats() const;

 private:
  Sequence& new_sequence(Group& group, int index, std::vector<TokenId> tokens);
  void retire_segment(Sequence& sequence, const PlannedSegment& planned, SegmentResult& result);
  void count_tree(Sequence& sequence, int rows, const SegmentResult& result);
  void fork_choices(Sequence& leader);
  void extend(Sequence& sequence, const PlannedSegment& planned, SegmentResult& result);
  void end_if_forced(Sequence& sequence);
  void park_beam(Sequence& beam, SegmentResult& result);
  void advance_beams(Group& group);
  Update& update_of(Group& group);
  void count_step(Group& group) const;
  void end_choice(Sequence& sequence);
  void fail(Group& group, const RequestError& error);
  RequestError count_non_finite();

  const StepLimits& limits_;
  Roster roster_;
  TreeSizer sizer_;
  StepMasker masker_;
  std::unordered_map<RequestId, Group> groups_;  // After roster_, whose pages they give back.
  std::deque<PlannedStep> in_flight_;
  int64_t retired_steps_ = 0;
  int64_t update_round_ = 0;  // A request gets at most one update in each.
  int64_t non_finite_ = 0;
  SpeculationStats speculation_;
  SchedulerEvents events_;
};

}  // namespace gorgon
