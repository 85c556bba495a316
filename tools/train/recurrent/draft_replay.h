#pragma once

#include <span>

#include "comm/world.h"
#include "tools/train/state_cache.h"
#include "worker/drafters/drafter.h"

namespace gorgon {

// Lets the recurrent heads of a folder draft along known replies, as they would when served.
// Every rank makes the same calls.
class DraftReplay {
 public:
  // It calls no collective. `max_draft_len` may be 0. Throws InputError.
  DraftReplay(const std::filesystem::path& heads, int max_draft_len, const Worker& worker, Backend& backend,
              Collectives& collectives);

  int drafts() const { return static_cast<int>(drafter_->node_chances().size()) - 1; }
  // Over the steps that follow the prompt's. It replaces what the cache held.
  double tokens_per_step(std::span<const Conversation> conversations, StateCache& cache, World& world);

 private:
  using Reply = std::span<const HeadPass::Example>;  // The positions that are still to come.

  void step(std::span<Reply> replies, const Matrix& states);

  Collectives* collectives_;
  Arena arena_;
  std::unique_ptr<Drafter> drafter_;
  DraftContext context_;
  int32_t* state_rows_;
};

}  // namespace gorgon
