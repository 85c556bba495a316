#pragma once

#include <span>
#include <vector>

#include "tools/train/conversations/conversation.h"
#include "tools/train/head_pass.h"
#include "worker/worker.h"

namespace gorgon {

inline constexpr int kGpuPrefillRows = 8192;  // In a step, by default.

// Options for a worker that only prefills these conversations, and so leaves its memory to the caller.
WorkerOptions prefill_options(WorkerOptions options, std::span<const Conversation> conversations, bool gpu);

// The model's hidden states at the drafting positions of some conversations, recomputed by prefill.
class StateCache {
 public:
  // It holds `rows` states, or the longest conversation's if that is more.
  StateCache(Worker& worker, Backend& backend, int rows);

  // Queues the prefill of as many leading conversations as fit one step and the room left, and returns
  // their number. They must outlive their examples.
  size_t add(std::span<const Conversation> conversations);
  void clear() { examples_.clear(); }

  const Matrix& states() const { return states_; }
  // In the order in which they were added.
  const std::vector<HeadPass::Example>& examples() const { return examples_; }

 private:
  void encode(const StepPlan& plan, std::span<const Conversation> conversations);

  Worker* worker_;
  Arena arena_;
  Matrix states_;
  std::vector<HeadPass::Example> examples_;
};

}  // namespace gorgon
