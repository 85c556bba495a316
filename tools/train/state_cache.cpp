#include "tools/train/state_cache.h"

#include <algorithm>

#include "worker/model/model.h"

namespace gorgon {
namespace {

constexpr int kSlots = 64;

// Adds the conversation's positions from `first` on, as far as they are needed and `rows` allows.
void add_chain(StepPlan& plan, const Conversation& conversation, int first, int rows) {
  const Range wanted = conversation.drafting_positions();
  const int end = std::min(wanted.end, first + rows);
  const SlotId slot{static_cast<int32_t>(plan.segments.size())};
  Admission& admission = plan.admissions.emplace_back();
  admission.slot = slot;
  admission.tokens = conversation.tokens;
  admission.cached = first;
  for (int index = 0; index < ceil_div(end, kPageTokens); ++index) {
    plan.page_edits.push_back({slot, index, PageId{static_cast<int32_t>(plan.page_edits.size())}});
  }
  plan.segments.push_back({.slot = slot,
                           .kind = SegmentKind::Chain,
                           .rows = end - first,
                           .sampled_rows = std::max(0, end - std::max(first, wanted.begin))});
}

}  // namespace

WorkerOptions prefill_options(WorkerOptions options, std::span<const Conversation> conversations, bool gpu) {
  options.max_batch_size = kSlots;
  if (options.max_step_rows == 0) options.max_step_rows = gpu ? kGpuPrefillRows : 4 * kMaxTreeNodes;
  options.max_seq_len = std::ranges::max_element(conversations, {}, &Conversation::length)->length();
  options.kv_cache_tokens = std::max(options.max_seq_len, options.max_step_rows) + kSlots * kPageTokens;
  return options;
}

StateCache::StateCache(Worker& worker, Backend& backend, int rows)
    : worker_(&worker),
      arena_(backend),
      states_(arena_.matrix(std::max(rows, worker.limits().max_seq_len), worker.config().hidden_size,
                            worker.model().precision().activations)) {}

size_t StateCache::add(std::span<const Conversation> conversations) {
  const StepLimits& limits = worker_->limits();
  StepPlan plan;
  int rows = 0;
  int room = states_.rows - static_cast<int>(examples_.size());
  for (const Conversation& conversation : conversations) {
    const Range wanted = conversation.drafting_positions();
    room -= wanted.size();
    rows += wanted.end;
    const bool step_is_full = rows > limits.max_rows || std::ssize(plan.segments) == limits.slot_count;
    if (room < 0 || (step_is_full && !plan.segments.empty())) break;
    add_chain(plan, conversation, 0, limits.max_rows);
  }
  if (plan.segments.empty()) return 0;
  encode(plan, conversations);

  // Only a conversation that has the step to itself can be longer than the step.
  const Conversation& lone = conversations[0];
  for (int first = limits.max_rows; first < lone.drafting_positions().end; first += limits.max_rows) {
    StepPlan rest;
    add_chain(rest, lone, first, limits.max_rows);
    encode(rest, conversations);
  }
  return plan.segments.size();
}

void StateCache::encode(const StepPlan& plan, std::span<const Conversation> conversations) {
  const Matrix hidden = worker_->encode(plan);
  if (hidden.rows == 0) return;
  auto row = static_cast<int32_t>(examples_.size());
  arena_.backend().convert(hidden, states_.slice({row, row + hidden.rows}), nullptr);
  for (size_t index = 0; index < plan.segments.size(); ++index) {
    const int end = plan.admissions[index].cached + plan.segments[index].rows;
    for (int position = end - plan.segments[index].sampled_rows; position < end; ++position) {
      examples_.push_back({&conversations[index], position, row++});
    }
  }
}

}  // namespace gorgon
