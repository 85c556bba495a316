#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "coordinator/guidance/guide.h"

namespace gorgon {

// One sequence's Guide, and whether a thread of the MaskMaker has it.
struct Guidance {
  explicit Guidance(Guide first) : guide(std::move(first)) {}

  Guide guide;
  std::atomic<bool> walking = false;

  // The rest is the scheduler's.
  int walked_length = -1;  // Of the output, at the last walk.
  // Its mask is made between its steps, and it verifies no drafts, so that no other sequence waits for it.
  bool slow = false;
};

// Walks grammars on threads of its own, while the device runs the forward pass.
class MaskMaker {
 public:
  struct Walk {
    std::shared_ptr<Guidance> guidance;
    WalkOrder order;
  };

  MaskMaker() = default;
  MaskMaker(const MaskMaker&) = delete;
  ~MaskMaker();

  // Returns once all have ended, or after `patience`. The others then go on.
  void walk(std::vector<Walk> walks, std::chrono::duration<double> patience);

  // Returns at once. These walks take turns on one thread.
  void walk_aside(Walk walk);

  bool is_walking() const { return unfinished_ > 0; }

  // For up to a millisecond, until some walk ends.
  void wait_briefly();

 private:
  struct Lane {
    std::deque<Walk> queue;
    std::condition_variable filled;
    std::vector<std::thread> threads;
    size_t idle_threads = 0;
  };

  void add(Lane& lane, Walk walk, size_t most_threads);
  void work(Lane& lane);

  std::mutex mutex_;
  std::condition_variable ended_;
  Lane urgent_;
  Lane aside_;
  std::atomic<int> unfinished_ = 0;
  bool closed_ = false;
};

// Joins the rows of a step into StepMasks, with each distinct mask once.
class MaskList {
 public:
  explicit MaskList(int vocab_size) : words_each_(mask_words(vocab_size)) {}

  void add_unmasked(int rows);
  // For a tree's first `rows` nodes.
  void add_tree(const TreeMasks& tree, int rows, SlotId slot);

  StepMasks take() && { return std::move(masks_); }

 private:
  int32_t index_of(std::span<const uint32_t> mask, size_t digest);

  size_t words_each_;
  StepMasks masks_;
  std::unordered_map<size_t, int32_t> by_digest_;
};

}  // namespace gorgon
