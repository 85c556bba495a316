#include "coordinator/guidance/mask_maker.h"

#include <algorithm>
#include <utility>

namespace gorgon {
namespace {

constexpr size_t kMaxThreads = 8;

}  // namespace

MaskMaker::~MaskMaker() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  for (Lane* lane : {&urgent_, &aside_}) {
    lane->filled.notify_all();
    for (std::thread& thread : lane->threads) thread.join();
  }
}

void MaskMaker::walk(std::vector<Walk> walks, std::chrono::duration<double> patience) {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Guidance>> waiting;
  for (Walk& walk : walks) {
    waiting.push_back(walk.guidance);
    add(urgent_, std::move(walk), kMaxThreads);
  }
  ended_.wait_for(lock, patience, [&] {
    while (!waiting.empty() && !waiting.back()->walking) waiting.pop_back();
    return waiting.empty();
  });
}

void MaskMaker::walk_aside(Walk walk) {
  const std::scoped_lock lock(mutex_);
  add(aside_, std::move(walk), 1);
}

void MaskMaker::wait_briefly() {
  std::unique_lock lock(mutex_);
  if (is_walking()) ended_.wait_for(lock, std::chrono::milliseconds(1));
}

void MaskMaker::add(Lane& lane, Walk walk, size_t most_threads) {
  walk.guidance->walking = true;
  ++unfinished_;
  lane.queue.push_back(std::move(walk));
  if (lane.queue.size() > lane.idle_threads && lane.threads.size() < most_threads)
    lane.threads.emplace_back([this, &lane] { work(lane); });
  lane.filled.notify_one();
}

void MaskMaker::work(Lane& lane) {
  std::unique_lock lock(mutex_);
  for (;;) {
    ++lane.idle_threads;
    lane.filled.wait(lock, [&] { return closed_ || !lane.queue.empty(); });
    --lane.idle_threads;
    if (closed_) return;
    const Walk walk = std::move(lane.queue.front());
    lane.queue.pop_front();
    lock.unlock();
    // Unless its sequence has ended.
    if (walk.guidance.use_count() > 1) walk.guidance->guide.walk(walk.order);
    lock.lock();
    walk.guidance->walking = false;
    --unfinished_;
    ended_.notify_all();
  }
}

void MaskList::add_unmasked(int rows) { masks_.row_masks.insert(masks_.row_masks.end(), rows, kNoMask); }

void MaskList::add_tree(const TreeMasks& tree, int rows, SlotId slot) {
  for (int node = 0; node < rows; ++node) {
    const int32_t own = node < std::ssize(tree.node_masks) ? tree.node_masks[node] : kUnreachable;
    masks_.row_masks.push_back(
        own == kUnreachable
            ? own
            : index_of(std::span(tree.words).subspan(own * words_each_, words_each_), tree.digests[own]));
  }
  for (const ForcedRun& run : tree.forced_runs) masks_.forced_runs.emplace_back(run).slot = slot;
}

int32_t MaskList::index_of(std::span<const uint32_t> mask, size_t digest) {
  const auto next = static_cast<int32_t>(masks_.words.size() / words_each_);
  const auto [known, fresh] = by_digest_.try_emplace(digest, next);
  if (!fresh &&
      std::ranges::equal(mask, std::span(masks_.words).subspan(known->second * words_each_, words_each_)))
    return known->second;
  masks_.words.insert(masks_.words.end(), mask.begin(), mask.end());
  return next;
}

}  // namespace gorgon
