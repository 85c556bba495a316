#include "coordinator/api/gateway/gateway.h"

#include <condition_variable>
#include <limits>
#include <mutex>
#include <unordered_set>
#include <utility>

#include <fmt/core.h>

namespace gorgon {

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

Gateway::Gateway(Engine& engine, GatewayOptions options)
    : engine_(engine),
      info_(engine.info()),
      options_(std::move(options)),
      calls_(std::make_shared<Calls>()) {}

std::shared_ptr<Outbox> Gateway::open_call(Pace pace) {
  const size_t cap = pace == Pace::Streamed ? options_.max_unread_bytes : std::numeric_limits<size_t>::max();
  std::shared_ptr<Outbox> outbox(new Outbox(engine_, cap), [calls = calls_](Outbox* ended) {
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

int Gateway::open_calls() const {
  const std::lock_guard lock(calls_->mutex);
  return static_cast<int>(calls_->open.size());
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
}

}  // namespace gorgon
