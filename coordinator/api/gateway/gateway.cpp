#include "coordinator/api/gateway/gateway.h"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <mutex>
#include <random>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

#include "core/io/log.h"

namespace gorgon {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

std::string request_id_for(std::string_view offered) {
  const bool printable =
      std::ranges::all_of(offered, [](char letter) { return letter >= ' ' && letter <= '~'; });
  if (printable && !offered.empty() && offered.size() <= kMaxRequestIdBytes) return std::string(offered);
  thread_local std::mt19937_64 generator(uint64_t{std::random_device()()} << 32U | std::random_device()());
  return fmt::format("{:016x}{:016x}", generator(), generator());
}

}  // namespace

std::string_view gorgon_version() { return GORGON_VERSION; }

struct Gateway::Calls {
  std::mutex mutex;
  std::condition_variable emptied;
  std::unordered_set<Outbox*> open;
  bool stopping = false;

  void remove(Outbox* outbox) {
    const std::lock_guard lock(mutex);
    open.erase(outbox);
    if (open.empty()) emptied.notify_all();
  }

  std::vector<std::shared_ptr<Outbox>> refuse_more_and_list() {
    const std::lock_guard lock(mutex);
    stopping = true;
    std::vector<std::shared_ptr<Outbox>> alive;
    alive.reserve(open.size());
    for (Outbox* outbox : open) {
      if (auto owner = outbox->weak_from_this().lock()) alive.push_back(std::move(owner));
    }
    return alive;
  }
};

Gateway::Gateway(GatewayOptions options)
    : options_(std::move(options)),
      calls_(std::make_shared<Calls>()),
      budget_(std::make_shared<MemoryBudget>(options_.max_request_memory)) {}

void Gateway::attach(Engine& engine, Deployment deployment) {
  info_ = engine.info();
  deployment_ = std::move(deployment);
  engine_ = &engine;
}

bool Gateway::serving() const {
  // A gRPC server that is slow to stop may ask when the engine is gone.
  const std::lock_guard lock(calls_->mutex);
  return !calls_->stopping && engine_.load()->health() == EngineHealth::Serving;
}

void Gateway::require_token(std::string_view authorization) const {
  if (bears_token(authorization, options_.token)) return;
  throw Refusal(RefusalCause::Unauthenticated, "the bearer token is missing or wrong");
}

std::shared_ptr<CallRecord> Gateway::begin_call(std::string route, std::string_view offered_id) {
  const auto call = std::make_shared<CallRecord>();
  call->number = CallId{++calls_begun_};
  call->route = std::move(route);
  call->request_id = request_id_for(offered_id);
  call->account = std::make_shared<Account>(Account{budget_});
  return call;
}

std::shared_ptr<Outbox> Gateway::open_outbox(std::shared_ptr<CallRecord> call) {
  std::shared_ptr<Outbox> outbox(new Outbox(*engine_, std::move(call)), [calls = calls_](Outbox* ended) {
    calls->remove(ended);
    delete ended;
  });
  const std::lock_guard lock(calls_->mutex);
  if (calls_->stopping) throw RequestError(ErrorCode::Unavailable, "the server is stopping");
  if (std::cmp_greater_equal(calls_->open.size(), options_.max_open_calls)) {
    throw RequestError(
        ErrorCode::ResourceExhausted,
        fmt::format("the server has {} open calls (--max-open-calls)", options_.max_open_calls));
  }
  calls_->open.insert(outbox.get());
  return outbox;
}

GatewayStats Gateway::stats() const {
  GatewayStats stats{.memory_used = budget_->used(),
                     .memory_capacity = budget_->capacity(),
                     .dropped_connections = dropped_connections_};
  std::ranges::copy(refusals_, stats.refusals.begin());
  const std::lock_guard lock(calls_->mutex);
  stats.open_calls = static_cast<int>(calls_->open.size());
  return stats;
}

void Gateway::count_dropped_connections(size_t count) {
  const size_t before = dropped_connections_.fetch_add(static_cast<int64_t>(count));
  if (std::bit_width(before + count) == std::bit_width(before)) return;
  log::warn(fmt::format("descriptors are short, so connections are closed, idle ones first: {} so far",
                        before + count));
}

void Gateway::log_call(const CallRecord& call, std::string_view status,
                       std::optional<RefusalCause> refused) const {
  if (!options_.log_requests) return;
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - call.start;
  log::Fields fields{{"id", call.request_id},
                     {"route", call.route},
                     {"status", status},
                     {"milliseconds", std::chrono::round<std::chrono::milliseconds>(time).count()},
                     {"prompt_tokens", call.prompt_tokens.load()},
                     {"completion_tokens", call.completion_tokens.load()}};
  // The error's own message may quote the request.
  if (refused) fields.emplace_back("refused", kRefusalCauseNames[static_cast<size_t>(*refused)]);
  log::info("request", fields);
}

void Gateway::stop(std::chrono::milliseconds grace) {
  for (const auto& outbox : calls_->refuse_more_and_list()) outbox->seal();
  {
    std::unique_lock lock(calls_->mutex);
    calls_->emptied.wait_for(lock, grace, [&] { return calls_->open.empty(); });
  }
  for (const auto& outbox : calls_->refuse_more_and_list()) {
    outbox->close({ErrorCode::Unavailable, "the server has stopped"});
  }
  pool_.stop();
}

}  // namespace gorgon
