#include "comm/watchdog.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>

#include "comm/stop_signal.h"
#include "core/errors.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr auto kTick = 100ms;
constexpr double kLongestTick = 0.5;
// Healthy ranks can be silent for a moment, so a shorter timeout applies to work alone.
constexpr double kShortestSilence = 2;
constexpr double kSuspectSilence = 0.55;
// Rank 0 gets this long to answer its clients and save results. The others outlast it, since the
// launcher kills all ranks when one exits.
constexpr auto kLeaderGrace = 3s;
constexpr auto kFollowerGrace = 4s;
constexpr auto kFinalizeGrace = 30s;

void exit_after(std::chrono::seconds delay, int exit_code) {
  std::thread([=] {
    std::this_thread::sleep_for(delay);
    _exit(exit_code);
  }).detach();
}

}  // namespace

int exit_code_of(const std::exception& error) {
  const auto* refusal = dynamic_cast<const RequestError*>(&error);
  const bool bad_request = refusal != nullptr && refusal->code() == ErrorCode::InvalidArgument;
  return bad_request || dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
}

Watchdog::Deadline::Deadline(Watchdog& watchdog, const char* work, double extra_seconds)
    : watchdog_(&watchdog) {
  const std::lock_guard lock(watchdog.mutex_);
  watchdog.work_ = Work{work, extra_seconds, watchdog.now_ + Seconds(kTick).count()};
}

Watchdog::Deadline::~Deadline() {
  const std::lock_guard lock(watchdog_->mutex_);
  watchdog_->work_.reset();
}

Watchdog::Watchdog(Link& link) : link_(&link), last_heard_(link.size()) {
  for (int rank = 0; rank < link.size(); ++rank) {
    if ((rank == 0) != (link.rank() == 0)) peers_.push_back(rank);
  }
  thread_ = std::thread([this] { watch(); });
}

Watchdog::~Watchdog() { stop(); }

void Watchdog::set_timeout(double seconds) {
  const std::lock_guard lock(mutex_);
  timeout_ = seconds;
}

void Watchdog::on_failure(std::function<void(const std::string&)> handler) {
  const std::lock_guard lock(handler_mutex_);
  handler_ = std::move(handler);
}

void Watchdog::leave_on_signal(int exit_code, std::function<void()> last_words) {
  const std::lock_guard lock(leaving_mutex_);
  leaving_code_ = exit_code;
  last_words_ = std::move(last_words);
}

void Watchdog::stay_on_signal() { leave_on_signal(0, nullptr); }

std::optional<int> Watchdog::silent_rank() {
  const std::lock_guard lock(mutex_);
  const auto peer =
      std::ranges::find_if(peers_, [&](int rank) { return now_ - last_heard_[rank] > kSuspectSilence; });
  return peer == peers_.end() ? std::nullopt : std::optional(*peer);
}

void Watchdog::fail(const std::exception& error) { fail(error.what(), exit_code_of(error), Origin::Here); }

void Watchdog::exit() const {
  while (link_->rank() != 0 || !reported_) std::this_thread::sleep_for(10ms);
  _exit(exit_code_);
}

void Watchdog::finish(int exit_code) {
  stop();
  if (failed()) exit();
  if (link_->size() > 1) exit_after(kFinalizeGrace, std::max(exit_code, 1));
  link_->finalize();
}

void Watchdog::watch() {
  auto last_tick = std::chrono::steady_clock::now();
  while (!failed()) {
    {
      std::unique_lock lock(mutex_);
      if (stop_requested_.wait_for(lock, kTick, [&] { return stopping_; })) return;
      const auto tick = std::chrono::steady_clock::now();
      now_ += std::min(Seconds(tick - last_tick).count(), kLongestTick);
      last_tick = tick;
    }
    exchange_notes();
    heed_stop_signal();
    if (const auto cause = overdue()) {
      const bool leader_lost = link_->rank() != 0 && now_ - last_heard_[0] > kShortestSilence;
      fail(*cause, 1, leader_lost ? Origin::SilentLeader : Origin::Here);
    }
  }
}

void Watchdog::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::exchange_notes() {
  tell_peers({.stop_signal = stop_signal()});
  while (const auto note = link_->receive_note()) {
    {
      const std::lock_guard lock(mutex_);
      last_heard_[note->sender] = now_;
    }
    if (note->leaves) leave(note->exit_code);
    if (note->stop_signal != 0 && link_->rank() == 0) note_stop_signal(note->stop_signal);
    if (note->exit_code != 0) {
      fail(fmt::format("rank {}: {}", note->sender, note->cause.data()), note->exit_code, Origin::Peer);
    }
  }
}

void Watchdog::heed_stop_signal() {
  const std::lock_guard lock(leaving_mutex_);
  if (link_->rank() != 0 || stop_signal() == 0 || !last_words_ || failed()) return;
  if (const std::optional<int> rank = silent_rank(); rank && stop_signal() == SIGTERM) {
    return fail(fmt::format("rank {} has died or stalled", *rank), 1, Origin::Here);
  }
  try {
    last_words_();
  } catch (const std::exception& error) {
    return fail(error);
  }
  tell_peers({.leaves = true, .exit_code = leaving_code_});
  leave(leaving_code_);
}

void Watchdog::leave(int exit_code) {
  exit_after(kLeaderGrace, exit_code);
  link_->finalize_midway();
  _exit(exit_code);
}

void Watchdog::tell_peers(const Note& note) {
  for (const int peer : peers_) link_->send_note(peer, note);
}

std::optional<std::string> Watchdog::overdue() {
  const std::lock_guard lock(mutex_);
  if (timeout_ == 0) return std::nullopt;
  const bool work_is_late = work_ && now_ - work_->started > timeout_ + work_->extra_seconds;
  // Late work is more usefully blamed on a rank that has gone quiet.
  const double allowed_silence = work_is_late ? kShortestSilence : std::max(timeout_, kShortestSilence);
  for (const int peer : peers_) {
    const double silence = now_ - last_heard_[peer];
    if (silence > allowed_silence) {
      return fmt::format("rank {} has not answered for {:.0f} s (--step-timeout {})", peer, silence,
                         timeout_);
    }
  }
  if (!work_is_late) return std::nullopt;
  return fmt::format("{} has taken over {} s (--step-timeout {})", work_->name,
                     timeout_ + work_->extra_seconds, timeout_);
}

void Watchdog::fail(const std::string& cause, int exit_code, Origin origin) {
  int none = 0;
  if (!exit_code_.compare_exchange_strong(none, exit_code)) return;
  const bool leader = link_->rank() == 0;
  exit_after(leader ? kLeaderGrace : kFollowerGrace, exit_code);
  if (leader || origin == Origin::SilentLeader) log::error(cause);

  Note note{.exit_code = exit_code};
  cause.copy(note.cause.data(), note.cause.size() - 1);
  if (leader || origin == Origin::Here) tell_peers(note);
  const bool delivered = link_->sever(cause);
  if (!leader && origin == Origin::Here && !delivered) log::error(cause);

  const std::lock_guard lock(handler_mutex_);
  if (handler_) handler_(cause);
  reported_ = true;
}

}  // namespace gorgon
