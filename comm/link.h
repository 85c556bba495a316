#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

namespace gorgon {

// What waits throw once the job has failed. The cause has been reported elsewhere.
class LinkSevered : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A small message from one rank's watchdog to another's.
struct Note {
  int sender = 0;
  int stop_signal = 0;
  bool leaves = false;  // The job ends now, with `exit_code`, and has not failed.
  int exit_code = 0;    // Otherwise, not 0: the sender has failed, for `cause`.
  std::array<char, 1000> cause{};
};

// All use of MPI. Nothing blocks inside MPI: waits poll, so they can sleep, give up, and let a second
// thread exchange notes meanwhile. Without a launcher, MPI is never started.
class Link {
 public:
  // Throws InputError if a launcher started several ranks but gave them no way to meet.
  Link();
  ~Link();

  int rank() const;
  int size() const;

  // Ranks outnumber their cores, so a waiting rank should give its core away at once.
  void set_crowded(bool crowded);

  // Collectives, for one thread at a time. They throw LinkSevered.
  // The first returns rank 0's bytes, and calls `when_idle` now and then if they are long in coming.
  std::string broadcast(std::string bytes, const std::function<void()>& when_idle = {});
  void all_gather(const void* source, void* target, size_t bytes);
  void all_to_all(const void* source, void* target, size_t bytes);  // Needs several ranks.

  // For any thread.
  void send_note(int target, Note note);
  std::optional<Note> receive_note();
  // Gives unsent notes a moment to leave, then ends all communication. Returns whether they left.
  bool sever(const std::string& reason);

  // Every rank calls it, last of all, unless the job has failed.
  void finalize();
  // The same from a second thread, whatever the first is doing. Later calls never return.
  void finalize_midway();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon
