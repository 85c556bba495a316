#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "coordinator/service.h"
#include "core/io/report.h"

// Puts a service under load and times its answers as a client sees them.
namespace gorgon {

struct LoadShape {
  int requests = 0;
  int concurrency = 0;  // The most requests open at once. 0: no limit.
  // Poisson arrivals per second. A request's times count from its arrival, even if the limit on
  // concurrency holds it back. 0: each is sent as soon as there is room.
  double rate = 0;
  uint64_t seed = 0;  // Of the arrivals.
};

// Times in seconds.
class Latencies {
 public:
  void add(double seconds) { samples_.push_back(seconds); }
  size_t count() const { return samples_.size(); }
  double quantile(double fraction) const;  // Interpolated between neighbours; NaN if there are none.

 private:
  std::vector<double> samples_;
};

// Counts and times are those of the requests that succeeded.
struct LoadResult {
  int succeeded = 0;
  int failed = 0;
  std::string first_error;
  double seconds = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t choice_steps = 0;  // Each request's steps, times its choices.
  Latencies time_to_first_token;
  Latencies inter_token_latency;    // Between two updates with tokens. One update may bring several.
  Latencies time_per_output_token;  // A request's mean, after its first update.
  Latencies end_to_end;

  double tokens_per_second() const { return static_cast<double>(completion_tokens) / seconds; }
  double tokens_per_step() const {
    return static_cast<double>(completion_tokens) / static_cast<double>(choice_steps);
  }
  Report report() const;
};

// `make_request` is called for 0, 1, 2, ... on this thread. Returns once every request has ended.
LoadResult generate_load(Service& service, const LoadShape& shape,
                         const std::function<Request(int)>& make_request);

}  // namespace gorgon
