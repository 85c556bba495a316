#include "tools/train/guesses.h"

#include <fmt/core.h>

#include <algorithm>

#include "comm/watchdog.h"
#include "core/io/log.h"
#include "core/io/progress.h"

namespace gorgon {
namespace {

constexpr int64_t kCachedBatches = 8;
constexpr size_t kFewestReplies = 20;
constexpr size_t kFewestTokens = 2000;

void record_batch(std::span<const HeadPass::Example> batch, const Matrix& states, HeadPass& pass,
                  GuessRecord& record) {
  pass.load(states, batch);
  const std::vector<float> ranks = pass.rank_targets();
  for (int row = 0; row < std::ssize(batch); ++row) {
    const Range positions = batch[row].conversation->drafting_positions();
    if (batch[row].position == positions.begin) record.replies.emplace_back();
    GuessRecord::Ranks& guesses = record.replies.back().emplace_back();
    guesses.fill(GuessRecord::kPastEnd);
    for (int head = 0; head < std::min(record.heads, positions.end - batch[row].position); ++head) {
      const float rank = ranks[head * pass.rows() + row];
      const bool drafted = pass.has_target(head, row) && rank < GuessRecord::kMissed;
      guesses[head] = drafted ? static_cast<uint8_t>(rank) : GuessRecord::kMissed;
    }
  }
}

}  // namespace

std::span<const Conversation> refill(StateCache& cache, std::span<const Conversation> conversations,
                                     int64_t rows, World& world) {
  cache.clear();
  for (size_t added = 1; added > 0 && std::ssize(cache.examples()) < rows;) {
    const Watchdog::Deadline deadline(world.watchdog(), "measuring the heads");
    added = cache.add(conversations);
    conversations = conversations.subspan(added);
  }
  return conversations;
}

void warn_if_few(const GuessRecord& record, std::string_view remedy) {
  size_t tokens = 0;
  for (const auto& reply : record.replies) tokens += reply.size();
  if (record.replies.size() >= kFewestReplies && tokens >= kFewestTokens) return;
  log::warn(fmt::format(
      "tokens per step come from {} tokens in {} replies, too few to trust (aim for {} in {}); {}", tokens,
      record.replies.size(), kFewestTokens, kFewestReplies, remedy));
}

GuessRecord record_guesses(std::span<const Conversation> conversations, StateCache& cache, HeadPass& pass,
                           World& world, const std::function<bool()>& out_of_time) {
  GuessRecord record{pass.heads(), {}};
  Progress progress("measuring the heads", std::ssize(conversations), "replies");
  while (!conversations.empty() && (record.replies.empty() || !out_of_time || !out_of_time())) {
    // A batch costs the same however empty it is, so several are cached at once.
    conversations = refill(cache, conversations, kCachedBatches * pass.rows(), world);
    for (std::span rest(cache.examples()); !rest.empty();) {
      const Watchdog::Deadline deadline(world.watchdog(), "measuring the heads");
      const auto batch = rest.first(std::min<size_t>(rest.size(), pass.rows()));
      const int64_t replies_before = std::ssize(record.replies);
      record_batch(batch, cache.states(), pass, record);
      progress.advance(std::ssize(record.replies) - replies_before);
      rest = rest.subspan(batch.size());
    }
  }
  return record;
}

}  // namespace gorgon
