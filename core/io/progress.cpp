#include "core/io/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "core/io/log.h"

namespace gorgon {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kRedrawInterval{200};
constexpr milliseconds kFirstPlainLine{2'000};
constexpr milliseconds kShortestPlainInterval{5'000};
constexpr milliseconds kLongestPlainInterval{60'000};
constexpr int kBarCells = 20;

std::string duration_text(double seconds) {
  const auto whole = static_cast<int64_t>(seconds);
  if (whole >= 3600) return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
  return fmt::format("{}:{:02}", whole / 60, whole % 60);
}

size_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, int64_t total, std::string unit, int64_t already_done)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      total_(total),
      resumed_(already_done),
      terminal_(log::is_interactive()),
      done_(already_done),
      next_print_(start_ + (terminal_ ? kRedrawInterval : kFirstPlainLine)) {}

Progress::~Progress() {
  if (!printed_) return;
  print(Clock::now());
  if (terminal_) std::fputc('\n', stderr);
}

void Progress::advance(int64_t amount) {
  const std::lock_guard lock(mutex_);
  done_ += amount;
  const auto now = Clock::now();
  if (now < next_print_ || done_ == total_) return;
  print(now);
  // Plain lines thin out as the work goes on, so that a long job leaves a short log.
  const auto plain_interval =
      std::clamp<Clock::duration>((now - start_) / 4, kShortestPlainInterval, kLongestPlainInterval);
  next_print_ = now + (terminal_ ? kRedrawInterval : plain_interval);
}

void Progress::set_note(std::string note) {
  const std::lock_guard lock(mutex_);
  note_ = std::move(note);
}

std::string Progress::amount_text(double amount) const {
  if (unit_ != kBytes) return fmt::format("{:.{}f} {}", amount, amount < 10 ? 1 : 0, unit_);
  if (amount >= 1e9) return fmt::format("{:.2f} GB", amount / 1e9);
  return amount >= 1e6 ? fmt::format("{:.1f} MB", amount / 1e6) : fmt::format("{:.1f} kB", amount / 1e3);
}

void Progress::print(Clock::time_point now) {
  printed_ = true;
  const double seconds = std::chrono::duration<double>(now - start_).count();
  const double rate = static_cast<double>(done_ - resumed_) / seconds;

  std::string line = label_ + ":";
  if (total_ > 0) {
    const int64_t percent = std::clamp<int64_t>(done_ * 100 / total_, 0, 100);
    const std::string filled(percent * kBarCells / 100, '#');
    if (terminal_) line += fmt::format(" [{:.<{}}]", filled, kBarCells);
    line += unit_ == kBytes ? fmt::format(" {}% of {}", percent, amount_text(static_cast<double>(total_)))
                            : fmt::format(" {}/{}", done_, total_);
  } else {
    line += " " + (unit_ == kBytes ? amount_text(static_cast<double>(done_)) : std::to_string(done_));
  }
  line += fmt::format(", {}/s, ", amount_text(rate));
  line += done_ < total_ && rate > 0 ? duration_text(static_cast<double>(total_ - done_) / rate) + " left"
                                     : duration_text(seconds);
  if (!note_.empty()) line += ", " + note_;

  if (!terminal_) {
    log::info(line);
    return;
  }
  // A line that wraps cannot be redrawn.
  line.resize(std::min(line.size(), terminal_columns() - 1));
  std::fputs(("\r" + line + "\033[K").c_str(), stderr);
}

}  // namespace gorgon
