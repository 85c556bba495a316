#include "coordinator/scheduler/scheduler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "coordinator/text/grammar/compiler.h"

namespace gorgon {
namespace {

RequestError no_token_left() {
  return {ErrorCode::InvalidArgument,
          "no token is left to choose: logit_bias, bad_words, no_repeat_ngram_size, min_tokens and any "
          "grammar ban them all"};
}

bool has_nan(const SegmentResult& result, size_t row) {
  return row < result.scores.size() && std::isnan(result.scores[row].raw_logprob);
}

template <class Item>
void drop_front(std::vector<Item>& items, int count) {
  items.erase(items.begin(), items.begin() + count);
}

// What the prompt's own step verifies.
std::span<const TokenId> given_drafts_of(const PreparedRequest& work, const StepLimits& limits) {
  if (!work.grammar) return work.params.draft_token_ids;
  if (!work.speculate || work.params.n > 1 || limits.node_chances.size() == 1) return {};
  const std::span<const TokenId> opening = work.grammar->opening();
  return opening.first(std::min<size_t>(opening.size(), work.max_tokens - 1));
}

// Compares a token with the next given draft, if any. False if that draft and the rest are refused.
bool check_draft(Sequence& sequence, TokenId token) {
  if (sequence.given_drafts.empty()) return true;
  if (token == sequence.given_drafts.front() && sequence.drafts_left() > sequence.maskless_drafts) {
    sequence.given_drafts = sequence.given_drafts.subspan(1);
    if (!sequence.prepared.grammar) ++sequence.group.usage.accepted_draft_tokens;
    return true;
  }
  sequence.given_drafts = {};
  sequence.admitted = false;
  sequence.draft_nodes = 1;
  return false;
}

std::optional<FinishReason> finish_reason(const Sequence& sequence) {
  const std::span output = std::span(sequence.tokens).last(sequence.output_length());
  if (sequence.prepared.ending_of(output, sequence.output_length()) > 0) return FinishReason::Stop;
  if (sequence.output_length() >= sequence.prepared.max_tokens) return FinishReason::Length;
  return std::nullopt;
}

void confirm(Sequence& sequence, const PlannedSegment& planned, int kv_length) {
  sequence.kv_bound += kv_length - sequence.kv_length - planned.growth();
  sequence.kv_length = kv_length;
}

}  // namespace

Scheduler::Scheduler(StepRunner& runner, const EngineOptions& options)
    : limits_(runner.limits()),
      roster_(limits_, options.prefix_cache),
      sizer_(runner, options.fixed_tree),
      masker_(limits_) {}

void Scheduler::add(RequestId id, std::shared_ptr<const PreparedRequest> prepared) {
  Group& group = groups_[id];
  group.id = id;
  group.prepared = std::move(prepared);
  const PreparedRequest& work = *group.prepared;
  group.open_choices = work.params.n;
  group.usage.prompt_tokens = work.prompt_length();
  if (work.params.prompt_logprobs) group.unscored = work.prompt_length() - 1;
  if (work.uses_beams()) group.beams = std::make_unique<BeamSearch>(work);

  // The other choices are forked from this one, once it has run the prompt.
  Sequence& leader = new_sequence(group, 0, work.prompt);
  leader.given_drafts = given_drafts_of(work, limits_);
  roster_.enqueue(leader);
}

void Scheduler::cancel(RequestId id) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return;
  for (const std::unique_ptr<Sequence>& sequence : found->second.sequences) {
    if (sequence) roster_.remove(*sequence);
  }
  groups_.erase(found);
}

void Scheduler::stop_choice(RequestId id, int index) {
  const auto found = groups_.find(id);
  if (found == groups_.end()) return;
  if (Sequence* sequence = found->second.sequences.at(index).get()) end_choice(*sequence);
}

std::optional<StepPlan> Scheduler::plan() {
  const int64_t number = retired_steps_ + steps_in_flight() + 1;
  for (;;) {
    const bool was_walking = masker_.is_walking();
    PlannedStep step = plan_step(roster_, sizer_, limits_, number);
    events_.started.insert(events_.started.end(), step.started.begin(), step.started.end());
    step.awaits_masks = step.plan.masked;
    if (!step.segments.empty()) return std::move(in_flight_.emplace_back(std::move(step)).plan);
    if (!in_flight_.empty() || groups_.empty()) return std::nullopt;
    if (was_walking) {
      masker_.wait_briefly();
      return std::nullopt;
    }
    // All wait for each other's pages. Any sequence fits by itself, so this ends.
    if (roster_.active().empty()) throw std::logic_error("A request does not fit an empty KV cache");
    roster_.preempt_last();
  }
}

StepMasks Scheduler::masks() {
  in_flight_.front().awaits_masks = false;
  const std::vector<PlannedSegment>& segments = in_flight_.front().segments;
  StepMasks masks = masker_.masks_for(segments, roster_);
  ++update_round_;
  for (const PlannedSegment& planned : segments) {
    if (Sequence* sequence = roster_.holder(planned.lease); sequence != nullptr && planned.draws())
      end_if_forced(*sequence);
  }
  return masks;
}

void Scheduler::retire(StepResult result) {
  const PlannedStep step = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++retired_steps_;
  ++update_round_;
  for (size_t index = 0; index < step.segments.size(); ++index) {
    const PlannedSegment& planned = step.segments[index];
    if (Sequence* sequence = roster_.holder(planned.lease)) {
      retire_segment(*sequence, planned, result.segments.at(index));
    }
  }
  masker_.observe_step(result.seconds);
  sizer_.observe_step(step.shape, result.seconds, result.recorded);
  if (step.shape.batch.speculating > 0) speculation_.tree_rows = step.shape.tree_rows;
}

SchedulerEvents Scheduler::take_events() { return std::exchange(events_, {}); }

SchedulerStats Scheduler::stats() const {
  const int running = roster_.running_requests();
  return {.running = running,
          .waiting = static_cast<int>(groups_.size()) - running,
          .pages = roster_.pool().counts(),
          .steps = retired_steps_,
          .preemptions = roster_.preemptions(),
          .non_finite = non_finite_,
          .speculation = speculation_};
}

Sequence& Scheduler::new_sequence(Group& group, int index, std::vector<TokenId> tokens) {
  return *group.sequences.emplace_back(
      std::make_unique<Sequence>(group, index, std::move(tokens), roster_.pool()));
}

void Scheduler::retire_segment(Sequence& sequence, const PlannedSegment& planned, SegmentResult& result) {
  Group& group = sequence.group;
  if (const std::optional<RequestError> error = grammar_failure(sequence); error && planned.draws())
    return fail(group, *error);
  if (planned.segment.kind == SegmentKind::Tree) count_tree(sequence, planned.segment.rows, result);
  if (const int count = planned.prompt_scores; count > 0) {
    const auto is_finite = [](const TokenScore& score) { return std::isfinite(score.raw_logprob); };
    if (!std::ranges::all_of(std::span(result.scores).first(count), is_finite)) {
      fail(group, count_non_finite());
      return;
    }
    std::move(result.scores.begin(), result.scores.begin() + count, std::back_inserter(group.prompt_scores));
    group.unscored -= count;
    drop_front(result.tokens, count);
    drop_front(result.scores, count);
  }
  if (!planned.draws()) {
    confirm(sequence, planned, sequence.kv_length + planned.segment.rows);
    roster_.settle(sequence);
    return;
  }
  --sequence.draws_in_flight;
  count_step(group);
  if (group.beams) {
    confirm(sequence, planned, sequence.length());
    park_beam(sequence, result);
  } else {
    extend(sequence, planned, result);
  }
}

void Scheduler::count_tree(Sequence& sequence, int rows, const SegmentResult& result) {
  if (rows == 1) return sequence.luck.observe(0, 0);
  // Padding costs time like any row. One request's tree says nothing about the others'.
  if (sequence.prepared.tree.empty()) sizer_.observe_tree(rows, result.accepted_nodes, sequence.luck);
  const int nodes = rows - result.padding_rows;
  if (nodes == 1) return;
  ++speculation_.drafts;
  speculation_.draft_tokens += nodes - 1;
  speculation_.accepted_tokens += std::ssize(result.accepted_nodes);
  for (int node = 0; node < nodes; ++node) ++speculation_.verified_by_node[node];
  ++speculation_.accepted_by_node[0];
  for (size_t depth = 0; depth < result.accepted_nodes.size(); ++depth) {
    ++speculation_.accepted_by_depth.at(depth);
    ++speculation_.accepted_by_node.at(result.accepted_nodes[depth]);
  }
}

void Scheduler::fork_choices(Sequence& leader) {
  Group& group = leader.group;
  for (int index = 1; index < leader.prepared.params.n; ++index) {
    roster_.fork(new_sequence(group, index, leader.prepared.prompt), leader);
  }
}

void Scheduler::extend(Sequence& sequence, const PlannedSegment& planned, SegmentResult& result) {
  Group& group = sequence.group;
  const bool leads = sequence.index == 0 && sequence.output_length() == 0;
  size_t taken = 0;
  bool stuck = false;
  for (const TokenId token : result.tokens) {
    if (finish_reason(sequence)) break;
    stuck = token == kNoToken || has_nan(result, taken);
    if (stuck) break;
    sequence.tokens.push_back(token);
    ++taken;
    if (!check_draft(sequence, token)) break;
  }
  const bool is_banned =
      stuck && result.tokens[taken] == kNoToken && sequence.may_ban_all(limits_.vocab_size);
  confirm(sequence, planned, sequence.length() - 1);
  if (leads) fork_choices(sequence);
  roster_.settle(sequence);

  ChoiceUpdate& choice = update_of(group).choices.emplace_back();
  choice.index = sequence.index;
  choice.token_ids = std::move(result.tokens);
  choice.token_ids.resize(taken);
  if (sequence.prepared.params.logprobs) {
    choice.logprobs = std::move(result.scores);
    choice.logprobs.resize(taken);
  }
  choice.finish_reason = finish_reason(sequence);
  if (stuck) {
    update_of(group).error = is_banned ? no_token_left() : count_non_finite();
    events_.updates[group.update_index].failed_choices.push_back(sequence.index);
  }
  if (stuck || choice.finish_reason) return end_choice(sequence);
  if (sequence.guidance) masker_.follow(sequence, std::move(result.draft));
}

// The step that is running could only draw the same tokens, so its result is dropped.
void Scheduler::end_if_forced(Sequence& sequence) {
  const std::span<const TokenId> rest = forced_rest(sequence);
  if (rest.empty()) return;
  ChoiceUpdate& choice = update_of(sequence.group).choices.emplace_back();
  choice.index = sequence.index;
  for (const TokenId token : rest) {
    sequence.tokens.push_back(token);
    choice.token_ids.push_back(token);
    choice.finish_reason = finish_reason(sequence);
    if (choice.finish_reason) break;
  }
  end_choice(sequence);
}

void Scheduler::park_beam(Sequence& beam, SegmentResult& result) {
  if (result.tokens.front() == kNoToken ? !beam.may_ban_all(limits_.vocab_size) : has_nan(result, 0)) {
    return fail(beam.group, count_non_finite());
  }
  beam.next_tokens.emplace();
  if (result.tokens.front() != kNoToken) *beam.next_tokens = std::move(result.scores.front().top);
  roster_.settle(beam);
  // Its successors are admitted anew in any case, and a search may be wider than the batch.
  roster_.unseat(beam);
  Group& group = beam.group;
  if (std::ranges::all_of(group.sequences,
                          [](const auto& other) { return other->next_tokens.has_value(); })) {
    advance_beams(group);
  }
}

void Scheduler::advance_beams(Group& group) {
  std::vector<std::vector<TokenLogprob>> next_tokens;
  for (const auto& beam : group.sequences) next_tokens.push_back(*std::move(beam->next_tokens));
  const std::vector<BeamSearch::Continuation> continuations = group.beams->advance(next_tokens);
  if (continuations.empty()) {
    std::vector<ChoiceUpdate>& choices = update_of(group).choices = group.beams->choices();
    if (std::ssize(choices) < group.prepared->params.n) {
      choices.clear();
      fail(group, no_token_left());
    } else {
      cancel(group.id);
    }
    return;
  }

  const std::vector<std::unique_ptr<Sequence>> parents = std::exchange(group.sequences, {});
  // Indices go on counting, since both rounds are in the roster for a moment.
  int index = parents.back()->index;
  for (const auto& [parent, token] : continuations) {
    Sequence& child = new_sequence(group, ++index, parents[parent]->tokens);
    child.tokens.push_back(token);
    fork_guidance(child, *parents[parent]);
    roster_.fork(child, *parents[parent]);
  }
  for (const auto& parent : parents) roster_.remove(*parent);
}

Update& Scheduler::update_of(Group& group) {
  if (group.last_update_round != update_round_) {
    group.update_index = events_.updates.size();
    RequestUpdate& added = events_.updates.emplace_back();
    added.id = group.id;
    added.update.prompt_logprobs = std::exchange(group.prompt_scores, {});
    group.last_update_round = update_round_;
  }
  Update& update = events_.updates[group.update_index].update;
  update.usage = group.usage;
  return update;
}

void Scheduler::count_step(Group& group) const {
  if (std::exchange(group.last_counted_step, retired_steps_) != retired_steps_) ++group.usage.steps;
}

void Scheduler::end_choice(Sequence& sequence) {
  Group& group = sequence.group;
  roster_.remove(sequence);
  group.sequences[sequence.index].reset();
  if (--group.open_choices == 0) cancel(group.id);
}

void Scheduler::fail(Group& group, const RequestError& error) {
  update_of(group).error = error;
  cancel(group.id);
}

RequestError Scheduler::count_non_finite() {
  ++non_finite_;
  return {ErrorCode::Internal, "the model's logits are not finite"};
}

}  // namespace gorgon
