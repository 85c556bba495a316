#include "tools/train/recurrent/draft_replay.h"

#include <algorithm>

#include "comm/watchdog.h"
#include "core/io/progress.h"
#include "tools/train/guesses.h"
#include "worker/drafters/recurrent/recurrent_heads.h"

namespace gorgon {
namespace {

constexpr int kSlots = 8;
constexpr int kCachedRows = 1 << 14;

int accepted_drafts(const DraftTree& draft, std::span<const TokenId> truth) {
  int reached = 0;
  int depth = 0;
  for (int node = 1; node < draft.count && depth < std::ssize(truth); ++node) {
    if (draft.parent(node) != reached || draft.token(node) != truth[depth]) continue;
    reached = node;
    ++depth;
  }
  return depth;
}

}  // namespace

DraftReplay::DraftReplay(const std::filesystem::path& heads, int max_draft_len, const Worker& worker,
                         Backend& backend, Collectives& collectives)
    : collectives_(&collectives), arena_(backend), state_rows_(arena_.array<int32_t>(kSlots)) {
  WorkerOptions options;
  options.heads = heads;
  options.max_draft_len = max_draft_len;
  StepLimits limits = worker.limits();
  limits.slot_count = kSlots;
  limits.max_sampled_rows = kSlots * kMaxTreeNodes;
  drafter_ = make_recurrent_drafter({options, worker.model(), limits, 1, arena_, arena_, collectives});

  // A slot's whole history is its newest token, which is all that these heads read of it.
  std::vector<PlacedSegment> segments(kSlots);
  for (int slot = 0; slot < kSlots; ++slot) segments[slot].slot = SlotId{slot};
  context_.table.slots = arena_.copy_of(std::vector<Slot>(kSlots));
  context_.table.histories = arena_.array<TokenId>(kSlots);
  context_.table.positions = 1;
  context_.segments = arena_.copy_of(segments);
  context_.verdicts = arena_.copy_of(std::vector(kSlots, Verdict{.gained = 1}));
  context_.last_rows = state_rows_;
}

double DraftReplay::tokens_per_step(std::span<const Conversation> conversations, StateCache& cache,
                                    World& world) {
  int64_t tokens = 0;
  int64_t steps = 0;
  Progress progress("drafting along the replies", std::ssize(conversations), "replies");
  while (!conversations.empty()) {
    conversations = refill(cache, conversations, kCachedRows, world);
    tokens += std::ssize(cache.examples());
    std::vector<Reply> replies;
    for (Reply rest = cache.examples(); !rest.empty(); rest = rest.subspan(replies.back().size()))
      replies.push_back(rest.first(rest.front().conversation->drafting_positions().size()));

    while (!replies.empty()) {
      const Watchdog::Deadline deadline(world.watchdog(), "measuring the heads");
      const auto running = std::span(replies).first(std::min<size_t>(replies.size(), kSlots));
      step(running, cache.states());
      steps += std::ssize(running);
      progress.advance(
          static_cast<int64_t>(std::erase_if(replies, [](Reply reply) { return reply.empty(); })));
    }
  }
  return static_cast<double>(tokens) / static_cast<double>(steps);
}

void DraftReplay::step(std::span<Reply> replies, const Matrix& states) {
  const auto from_root = [](Reply reply) {
    return std::span(reply.front().conversation->tokens).subspan(reply.front().position + 1);
  };
  std::vector<TokenId> roots;
  std::vector<int32_t> state_rows;
  for (const Reply reply : replies) {
    roots.push_back(from_root(reply).front());
    state_rows.push_back(reply.front().state_row);
  }
  Backend& backend = arena_.backend();
  backend.upload(context_.table.histories, roots.data(), std::span(roots).size_bytes());
  backend.upload(state_rows_, state_rows.data(), std::span(state_rows).size_bytes());
  context_.segment_count = static_cast<int>(replies.size());
  context_.hidden = states;
  drafter_->propose(context_);

  const std::vector<Slot> slots = read_array(backend, context_.table.slots, replies.size());
  collectives_->check();
  for (size_t index = 0; index < replies.size(); ++index) {
    Reply& reply = replies[index];
    const size_t gained = 1 + accepted_drafts(slots[index].draft, from_root(reply).subspan(1));
    reply = reply.subspan(std::min(gained, reply.size()));
  }
}

}  // namespace gorgon
