#include "tools/bench/step_timing.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <latch>

#include "kernels/shared/ops.h"
#include "tools/bench/step_costs.h"
#include "tools/bench/timing.h"

namespace gorgon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kWarmUpSteps = 4;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Watches the last request of a batch: once it decodes, all of them do.
class StepClock {
 public:
  explicit StepClock(int steps) : wanted_(steps) {}

  void observe(const Usage& usage) {
    if (usage.steps > latest_.steps && latest_.steps >= kWarmUpSteps && !done()) {
      const int steps = usage.steps - latest_.steps;
      seconds_.insert(seconds_.end(), steps, seconds_since(arrived_) / steps);
    }
    arrived_ = Clock::now();
    latest_ = usage;
  }

  bool done() const { return std::ssize(seconds_) >= wanted_; }
  double seconds() const { return median(seconds_); }

 private:
  int wanted_;
  Usage latest_;
  Clock::time_point arrived_;
  std::vector<double> seconds_;
};

void require_room(const Engine& engine, const StepWorkload& workload, int rows_each) {
  const StepLimits& limits = engine.info().limits;
  const int rows = std::min(limits.max_rows, limits.max_sampled_rows);
  const int64_t kv_tokens = int64_t{limits.page_count} * kPageTokens;
  if (workload.batch > limits.slot_count || workload.batch * rows_each > rows ||
      int64_t{workload.batch} * (workload.context + workload.steps + kSlotOverrun) > kv_tokens) {
    throw InputError(
        fmt::format("--batch {} with {} rows each does not fit one step, which takes {} sequences, {} "
                    "sampled rows and {} KV tokens; "
                    "see --max-batch-size and --max-draft-len",
                    workload.batch, rows_each, limits.slot_count, rows, kv_tokens));
  }
}

}  // namespace

double time_steps(Engine& engine, const StepWorkload& workload, bool speculate) {
  require_room(engine, workload, speculate ? static_cast<int>(engine.info().limits.node_chances.size()) : 1);
  engine.clear_prefix_cache();
  StepClock clock(workload.steps);
  std::optional<RequestError> failure;
  std::latch measured(1);
  std::latch ended(workload.batch);
  bool measuring = true;  // Like the clock and the failure, it belongs to the engine's output thread.

  std::vector<RequestId> ids;
  for (int index = 0; index < workload.batch; ++index) {
    Request request{random_prompt(engine.info().limits, workload.context, index), workload.sampling,
                    speculate};
    request.sampling.ignore_eos = true;
    ids.push_back(
        engine.submit(std::move(request), [&, is_last = index + 1 == workload.batch](const Update& update) {
          if (is_last) clock.observe(update.usage);
          if (measuring && (clock.done() || update.last)) {
            measuring = false;
            failure = update.error;
            measured.count_down();
          }
          if (update.last) ended.count_down();
        }));
  }
  measured.wait();
  for (const RequestId id : ids) engine.cancel(id);
  ended.wait();
  if (failure) throw RequestError(*failure);
  if (!clock.done())
    throw InputError("a sequence ended before all steps were timed; lower --context or --steps");
  return clock.seconds();
}

double time_prefill(Engine& engine, int tokens) {
  return median_of_runs(3, [&] {
    engine.clear_prefix_cache();
    Request request{random_prompt(engine.info().limits, tokens, 0), {}, false};
    request.sampling.max_tokens = 1;
    request.sampling.temperature = 0;
    const auto start = Clock::now();
    complete(engine, std::move(request));
    return seconds_since(start);
  });
}

double read_bytes_per_second(Backend& backend) {
  // Far more than any cache holds.
  const size_t bytes =
      std::min(backend.free_bytes() / 4, backend.is_gpu() ? size_t{8} << 30 : size_t{512} << 20);
  const auto teams = static_cast<int>(bytes / ReadAll::kTeamBytes);
  Arena arena(backend);
  const Matrix data = arena.matrix(teams, ReadAll::kTeamBytes / sizeof(float), DType::F32);
  fill_random(backend, data, 1, 0);
  const ReadAll read{data.row<ReadAll::Words>(0), teams, arena.array<uint64_t>(teams)};
  return static_cast<double>(teams) * ReadAll::kTeamBytes /
         median_of_runs(5, [&] { return device_seconds(backend, [&] { backend.run({read}); }); });
}

}  // namespace gorgon
