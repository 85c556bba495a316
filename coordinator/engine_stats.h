#pragma once

#include <array>
#include <cstdint>

#include "core/ids.h"

namespace gorgon {

struct LatencyHistogram {
  // Upper bounds, in seconds.
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,  0.5,
                                      1.0,   2.5,    5.0,   10.0, 20.0,  40.0, 80.0, 160.0, 640.0};

  std::array<int64_t, kBounds.size() + 1> counts{};  // Not cumulative; the last has no upper bound.
  int64_t count = 0;
  double sum = 0;

  void observe(double seconds);
};

// free + cached + referenced == total.
struct PageCounts {
  int total = 0;
  int free = 0;
  int cached = 0;  // Held only by the prefix cache, and given up on demand.
  int referenced = 0;
};

struct SpeculationStats {
  int tree_rows = 1;   // The tree size now in use, with its root: 1 is plain decoding.
  int64_t drafts = 0;  // Trees of more than one row that were verified.
  int64_t draft_tokens = 0;
  int64_t accepted_tokens = 0;
  std::array<int64_t, kMaxDraftDepth> accepted_by_depth{};  // [0] counts each tree's first draft.
  std::array<int64_t, kMaxTreeNodes> verified_by_node{};    // By node index; [0] is the root.
  std::array<int64_t, kMaxTreeNodes> accepted_by_node{};
};

struct SchedulerStats {
  int running = 0;  // Requests.
  int waiting = 0;
  PageCounts pages;
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t non_finite = 0;  // Sequences that ended because their logits were not finite.
  SpeculationStats speculation;
};

// Counted as updates go out, so a request that has had its last update is in them.
struct RequestStats {
  int64_t prompt_tokens = 0;
  int64_t cached_prompt_tokens = 0;
  int64_t generation_tokens = 0;
  int64_t finished_by_stop = 0;  // Choices.
  int64_t finished_by_length = 0;
  int64_t succeeded = 0;  // Requests.
  int64_t cancelled = 0;
  int64_t failed = 0;
  LatencyHistogram queue_time;
  LatencyHistogram time_to_first_token;
  LatencyHistogram inter_token_latency;    // Between two steps that gave a request tokens.
  LatencyHistogram time_per_output_token;  // A choice's mean, after its first token.
  LatencyHistogram end_to_end_latency;
};

struct EngineStats {
  SchedulerStats scheduler;
  RequestStats requests;
};

}  // namespace gorgon
