#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace gorgon {

class Link;
class Watchdog;

// The ranks of this job, joined on the host by MPI. A process that no launcher started is a world of
// one. There is one World in a process, used from one thread at a time. Every rank makes the same
// calls; they wait without burning a core, and throw once any rank has failed.
class World {
 public:
  World();
  ~World();

  int rank() const;
  int size() const;
  bool is_leader() const { return rank() == 0; }

  // Copy rank 0's bytes to every rank.
  void broadcast(void* data, size_t bytes);
  std::string broadcast(std::string bytes);
  // Every rank's bytes, in rank order.
  std::vector<std::string> all_gather(const std::string& bytes);

  // Runs `work`, which must not wait for other ranks. If it throws on any rank, this throws the first
  // such rank's error on all of them.
  void together(const std::function<void()>& work);

  // The same for work that the job can do without: returns the first error's message on all ranks, or
  // nothing.
  std::string first_failure(const std::function<void()>& work);

  // Whether together() has thrown, so that every rank is on its way out for the same reason.
  bool agreed_to_fail() const { return agreed_to_fail_; }

  Link& link() const { return *link_; }
  Watchdog& watchdog() const { return *watchdog_; }

 private:
  std::unique_ptr<Link> link_;
  std::unique_ptr<Watchdog> watchdog_;
  bool agreed_to_fail_ = false;
};

}  // namespace gorgon
