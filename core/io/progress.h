#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace gorgon {

// A progress line on standard error, with the rate and the time left: a bar on a terminal, and rare
// plain lines elsewhere. Work that ends within a moment prints nothing. Thread-safe.
// Plain lines go through the log, so ranks other than 0 drop them; launchers give no rank a terminal.
class Progress {
 public:
  static constexpr const char* kBytes = "bytes";  // The unit that is shown as kB, MB or GB.

  // `unit` is a plural such as "prompts". A total of 0 means that it is not known.
  // `already_done` is work resumed from before, which does not count towards the rate.
  Progress(std::string label, int64_t total, std::string unit, int64_t already_done = 0);
  ~Progress();  // Ends the line.
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance(int64_t amount = 1);
  void set_note(std::string note);  // Shown at the end of the line, such as "loss 2.31".

 private:
  using Clock = std::chrono::steady_clock;

  std::string amount_text(double amount) const;
  void print(Clock::time_point now);

  const std::string label_;
  const std::string unit_;
  const int64_t total_;
  const int64_t resumed_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();

  std::mutex mutex_;
  int64_t done_;
  std::string note_;
  Clock::time_point next_print_;
  bool printed_ = false;
};

}  // namespace gorgon
