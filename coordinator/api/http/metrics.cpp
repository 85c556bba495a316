#include "coordinator/api/http/metrics.h"

#include <limits>
#include <numeric>
#include <vector>

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "coordinator/text/utf8.h"

namespace gorgon::http {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

// One scrape. Every sample bears the model's name.
class Scrape {
 public:
  struct Sample {
    std::string label_value;
    int64_t value;
  };

  explicit Scrape(const std::string& model_name) : model_name_(utf8::repair(model_name)) {}

  void gauge(const char* name, const char* help, double value) {
    begin(name, help, MetricType::Gauge);
    add().gauge.value = value;
  }

  void counter(const char* name, const char* help, int64_t value) {
    begin(name, help, MetricType::Counter);
    add().counter.value = static_cast<double>(value);
  }

  void labelled(MetricType type, const char* name, const char* help, const char* label,
                const std::vector<Sample>& samples) {
    begin(name, help, type);
    for (const Sample& sample : samples) {
      ClientMetric& metric = add();
      metric.label.push_back({label, sample.label_value});
      metric.counter.value = metric.gauge.value = static_cast<double>(sample.value);
    }
  }

  void histogram(const char* name, const char* help, const LatencyHistogram& source) {
    begin(name, help, MetricType::Histogram);
    ClientMetric::Histogram& target = add().histogram;
    const auto& bounds = LatencyHistogram::kBounds;
    for (size_t index = 0; index < source.counts.size(); ++index) {
      target.sample_count += source.counts[index];
      target.bucket.push_back({target.sample_count, index < bounds.size()
                                                        ? bounds[index]
                                                        : std::numeric_limits<double>::infinity()});
    }
    target.sample_sum = source.sum;
  }

  std::string text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  void begin(const char* name, const char* help, MetricType type) {
    families_.push_back({name, help, type, {}});
  }

  ClientMetric& add() {
    ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label.push_back({"model_name", model_name_});
    return metric;
  }

  std::string model_name_;
  std::vector<prometheus::MetricFamily> families_;
};

void add_load(Scrape& scrape, const SchedulerStats& stats) {
  const PageCounts& pages = stats.pages;
  const double usage = pages.total > 0 ? static_cast<double>(pages.referenced) / pages.total : 0;
  scrape.gauge("vllm:num_requests_running", "Requests in the batch", stats.running);
  scrape.gauge("vllm:num_requests_waiting", "Requests in the queue", stats.waiting);
  scrape.gauge("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1", usage);
  scrape.gauge("vllm:gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", usage);
  scrape.labelled(MetricType::Gauge, "gorgon:kv_pages", "KV pages; cached ones are given up on demand",
                  "state", {{"free", pages.free}, {"cached", pages.cached}, {"used", pages.referenced}});
  scrape.counter("vllm:num_preemptions_total", "Sequences put back for lack of pages", stats.preemptions);
  scrape.counter("gorgon:steps_total", "Forward passes", stats.steps);
  scrape.counter("gorgon:non_finite_logits_total", "Sequences whose logits were not finite",
                 stats.non_finite);
}

void add_gateway(Scrape& scrape, const GatewayStats& stats) {
  scrape.gauge("gorgon:open_calls", "Calls on all listeners, with those whose output is still unread",
               stats.open_calls);
  scrape.gauge("gorgon:request_memory_bytes", "Bodies, requests and unsent answers",
               static_cast<double>(stats.memory_used));
  scrape.gauge("gorgon:request_memory_limit_bytes", "--max-request-memory",
               static_cast<double>(stats.memory_capacity));
  scrape.counter("gorgon:dropped_connections_total", "Connections closed for lack of descriptors",
                 stats.dropped_connections);
  std::vector<Scrape::Sample> by_cause;
  for (const int64_t count : stats.refusals)
    by_cause.push_back({std::string(kRefusalCauseNames[by_cause.size()]), count});
  scrape.labelled(MetricType::Counter, "gorgon:refusals_total", "Requests that were never admitted", "cause",
                  by_cause);
}

void add_requests(Scrape& scrape, const RequestStats& stats, int64_t refused) {
  scrape.counter("vllm:prompt_tokens_total", "Prompt tokens, cached ones included", stats.prompt_tokens);
  scrape.counter("vllm:generation_tokens_total", "Generated tokens", stats.generation_tokens);
  scrape.counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the cache",
                 stats.prompt_tokens);
  scrape.counter("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache",
                 stats.cached_prompt_tokens);
  scrape.labelled(MetricType::Counter, "vllm:request_success_total", "Finished choices", "finished_reason",
                  {{"stop", stats.finished_by_stop}, {"length", stats.finished_by_length}});
  scrape.labelled(MetricType::Counter, "gorgon:requests_total",
                  "Requests that have ended, or were never admitted", "outcome",
                  {{"succeeded", stats.succeeded},
                   {"cancelled", stats.cancelled},
                   {"failed", stats.failed},
                   {"refused", refused}});
  scrape.histogram("vllm:request_queue_time_seconds", "From arrival to the first step", stats.queue_time);
  scrape.histogram("vllm:time_to_first_token_seconds", "From arrival to the first token",
                   stats.time_to_first_token);
  scrape.histogram("vllm:inter_token_latency_seconds", "Between two steps that gave a request tokens",
                   stats.inter_token_latency);
  scrape.histogram("vllm:request_time_per_output_token_seconds",
                   "A choice's mean time per token, after its first", stats.time_per_output_token);
  scrape.histogram("vllm:time_per_output_token_seconds",
                   "The older name of request_time_per_output_token_seconds", stats.time_per_output_token);
  scrape.histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token",
                   stats.end_to_end_latency);
}

void add_speculation(Scrape& scrape, const SpeculationStats& stats) {
  scrape.gauge("gorgon:tree_nodes", "The tree size now in use, with its root; 1 is plain decoding",
               stats.tree_rows);
  scrape.counter("vllm:spec_decode_num_drafts_total", "Trees verified", stats.drafts);
  scrape.counter("vllm:spec_decode_num_draft_tokens_total", "Drafts in those trees", stats.draft_tokens);
  scrape.counter("vllm:spec_decode_num_accepted_tokens_total", "Drafts accepted", stats.accepted_tokens);
  std::vector<Scrape::Sample> by_depth;
  for (const int64_t accepted : stats.accepted_by_depth)
    by_depth.push_back({std::to_string(by_depth.size()), accepted});
  scrape.labelled(MetricType::Counter, "vllm:spec_decode_num_accepted_tokens_per_pos_total",
                  "Drafts accepted at each depth, from 0", "position", by_depth);
}

}  // namespace

std::string metrics_text(const std::string& model_name, const EngineStats& stats,
                         const GatewayStats& gateway) {
  Scrape scrape(model_name);
  add_gateway(scrape, gateway);
  add_load(scrape, stats.scheduler);
  add_requests(scrape, stats.requests, std::reduce(gateway.refusals.begin(), gateway.refusals.end()));
  add_speculation(scrape, stats.scheduler.speculation);
  return scrape.text();
}

}  // namespace gorgon::http
