#include "tools/bench/load_generator.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <limits>
#include <memory>
#include <mutex>
#include <random>
#include <thread>

#include "core/io/progress.h"

namespace gorgon {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// When one request's tokens came.
struct Trace {
  Clock::time_point arrival;
  int choices = 1;
  size_t first_tokens = 0;
  std::vector<double> token_times;  // Seconds since the arrival, for each update with tokens.

  void note(const Update& update) {
    size_t tokens = 0;
    for (const ChoiceUpdate& choice : update.choices) tokens += choice.token_ids.size();
    if (tokens == 0) return;
    if (token_times.empty()) first_tokens = tokens;
    token_times.push_back(Seconds(Clock::now() - arrival).count());
  }
};

void add_success(LoadResult& result, const Trace& trace, const Usage& usage) {
  ++result.succeeded;
  result.prompt_tokens += usage.prompt_tokens;
  result.cached_tokens += usage.cached_tokens;
  result.completion_tokens += usage.completion_tokens;
  result.choice_steps += int64_t{usage.steps} * trace.choices;
  result.end_to_end.add(Seconds(Clock::now() - trace.arrival).count());

  const std::vector<double>& times = trace.token_times;
  if (!times.empty()) result.time_to_first_token.add(times.front());
  if (times.size() < 2) return;
  for (size_t index = 1; index < times.size(); ++index)
    result.inter_token_latency.add(times[index] - times[index - 1]);
  const double later_tokens =
      (usage.completion_tokens - static_cast<double>(trace.first_tokens)) / trace.choices;
  result.time_per_output_token.add((times.back() - times.front()) / later_tokens);
}

// Shared with the handlers.
class Tally {
 public:
  explicit Tally(int requests) : progress_("requests", requests, "requests") {}

  void wait_until_at_most(int open) {
    std::unique_lock lock(mutex_);
    ended_.wait(lock, [&] { return open_ <= open; });
  }

  void begin() {
    const std::lock_guard lock(mutex_);
    ++open_;
  }

  void end(const Trace& trace, const Usage& usage, const std::optional<RequestError>& error) {
    progress_.advance();
    const std::lock_guard lock(mutex_);
    if (!error) {
      add_success(result_, trace, usage);
    } else if (result_.failed++ == 0) {
      result_.first_error = error->what();
    }
    --open_;
    ended_.notify_all();
  }

  LoadResult finish(Clock::time_point start) {
    wait_until_at_most(0);
    result_.seconds = Seconds(Clock::now() - start).count();
    return std::move(result_);
  }

 private:
  Progress progress_;
  std::mutex mutex_;
  std::condition_variable ended_;
  int open_ = 0;
  LoadResult result_;
};

Report in_milliseconds(const Latencies& latencies) {
  Report report;
  report.add("median", 1000 * latencies.quantile(0.5)).add("p99", 1000 * latencies.quantile(0.99));
  return report;
}

}  // namespace

double Latencies::quantile(double fraction) const {
  if (samples_.empty()) return std::numeric_limits<double>::quiet_NaN();
  std::vector<double> sorted = samples_;
  std::ranges::sort(sorted);
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)], place - std::floor(place));
}

Report LoadResult::report() const {
  Report report;
  report.add("succeeded", succeeded).add("failed", failed);
  if (failed > 0) report.add("first_error", first_error);
  report.add("seconds", seconds)
      .add("prompt_tokens", prompt_tokens)
      .add("cached_tokens", cached_tokens)
      .add("completion_tokens", completion_tokens)
      .add("requests_per_second", succeeded / seconds)
      .add("tokens_per_second", tokens_per_second())
      .add("tokens_per_step", tokens_per_step())
      .add("time_to_first_token_ms", in_milliseconds(time_to_first_token))
      .add("inter_token_latency_ms", in_milliseconds(inter_token_latency))
      .add("time_per_output_token_ms", in_milliseconds(time_per_output_token))
      .add("end_to_end_ms", in_milliseconds(end_to_end));
  return report;
}

LoadResult generate_load(Service& service, const LoadShape& shape,
                         const std::function<Request(int)>& make_request) {
  const auto tally = std::make_shared<Tally>(shape.requests);
  std::mt19937_64 random(shape.seed);
  const Clock::time_point start = Clock::now();
  Clock::time_point arrival = start;
  for (int index = 0; index < shape.requests; ++index) {
    Request request = make_request(index);
    if (shape.rate > 0 && index > 0) {
      const Seconds gap(std::exponential_distribution<double>(shape.rate)(random));
      arrival += std::chrono::duration_cast<Clock::duration>(gap);
      std::this_thread::sleep_until(arrival);
    }
    if (shape.concurrency > 0) tally->wait_until_at_most(shape.concurrency - 1);

    Trace trace;
    trace.arrival = shape.rate > 0 ? arrival : Clock::now();
    trace.choices = request.sampling.n;
    tally->begin();
    try {
      service.submit(std::move(request), [tally, trace](const Update& update) mutable {
        trace.note(update);
        if (update.last) tally->end(trace, update.usage, update.error);
      });
    } catch (const RequestError& error) {
      tally->end(trace, {}, error);
    }
  }
  return tally->finish(start);
}

}  // namespace gorgon
