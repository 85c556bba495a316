#include "coordinator/engine.h"

#include <fmt/core.h>

#include <functional>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "coordinator/mailbox.h"
#include "coordinator/output_thread.h"
#include "coordinator/scheduler/scheduler.h"
#include "coordinator/text/grammar/compiler.h"
#include "core/io/log.h"

namespace gorgon {

class Engine::State {
 public:
  State(StepRunner& runner, EngineInfo info)
      : runner_(runner),
        info_(std::move(info)),
        scheduler_(runner, info_.options),
        scheduler_stats_(scheduler_.stats()),
        output_(info_.tokenizer, {.choice_stopped = std::bind_front(&State::stop_choice, this),
                                  .request_ended = std::bind_front(&State::end_request, this)}) {
    if (info_.tokenizer != nullptr)
      info_.grammars = &grammars_.emplace(*info_.tokenizer, info_.limits.vocab_size);
  }

  // First, since the compiler's threads call back.
  ~State() { grammars_.reset(); }

  void run() {
    try {
      while (advance()) {
      }
    } catch (const std::exception& error) {
      fail(fmt::format("the engine failed: {}", error.what()));
      throw;
    }
    output_.flush();
    const std::scoped_lock lock(mutex_);
    if (health_ == EngineHealth::Draining) health_ = EngineHealth::Stopped;
  }

  RequestId submit(Request request, UpdateHandler handler) {
    const OutputThread::Clock::time_point arrival = OutputThread::Clock::now();
    const std::shared_ptr<const PreparedRequest> prepared = prepare_request(std::move(request), info_);
    // Held while posting, so that fail() either refuses this request or finds it open.
    const std::scoped_lock lock(mutex_);
    if (health_ != EngineHealth::Serving) throw RequestError(ErrorCode::Unavailable, refusal_);
    if (open_requests_ >= info_.options.max_open_requests) {
      throw RequestError(ErrorCode::ResourceExhausted,
                         fmt::format("the queue is full: {} requests are open", open_requests_));
    }
    ++open_requests_;
    const RequestId id{++request_count_};
    output_.open(id, prepared, std::move(handler), arrival);
    commands_.post([this, id, prepared] { schedule(id, prepared); });
    return id;
  }

  void cancel(RequestId id) {
    output_.abort(id, RequestError(ErrorCode::Cancelled, "the request was cancelled"));
  }

  void drain() {
    const std::scoped_lock lock(mutex_);
    if (health_ != EngineHealth::Serving) return;
    health_ = EngineHealth::Draining;
    refusal_ = "the engine is shutting down";
    wake();
  }

  void fail(const std::string& reason) {
    {
      const std::scoped_lock lock(mutex_);
      if (health_ != EngineHealth::Failed) refusal_ = reason;
      health_ = EngineHealth::Failed;
      output_.abort_all(RequestError(ErrorCode::Unavailable, refusal_));
      wake();
    }
    output_.flush();
  }

  void clear_prefix_cache() {
    commands_.post([this] { scheduler_.clear_prefix_cache(); });
  }

  const EngineInfo& info() const { return info_; }

  EngineHealth health() const {
    const std::scoped_lock lock(mutex_);
    return health_;
  }

  EngineStats stats() const {
    const RequestStats requests = output_.stats();
    const std::scoped_lock lock(mutex_);
    return {scheduler_stats_, requests};
  }

 private:
  // A request waits here while its grammar compiles.
  void schedule(RequestId id, const std::shared_ptr<const PreparedRequest>& prepared) {
    if (!prepared->grammar) return scheduler_.add(id, prepared);
    compiling_.emplace(id, prepared);
    prepared->grammar->when_done([this, id] { commands_.post([this, id] { schedule_compiled(id); }); });
  }

  void schedule_compiled(RequestId id) {
    const auto waiting = compiling_.extract(id);
    if (waiting.empty()) return;
    try {
      waiting.mapped()->grammar->grammar();
      scheduler_.add(id, waiting.mapped());
    } catch (const RequestError& error) {
      output_.abort(id, error);
    }
  }

  // Submits one step or its masks, or collects one. False once there will be no more.
  bool advance() {
    const bool idle = scheduler_.is_idle();
    if (idle && is_done()) return false;
    for (const auto& command : idle ? commands_.wait() : commands_.take()) command();

    if (scheduler_.awaits_masks() && scheduler_.steps_in_flight() == 1) {
      const StepMasks masks = scheduler_.masks();
      publish();
      runner_.sample(masks);
      return true;
    }
    const bool may_plan = health() != EngineHealth::Failed;
    const bool has_room =
        !scheduler_.awaits_masks() && scheduler_.steps_in_flight() < info_.limits.steps_in_flight;
    if (const std::optional<StepPlan> plan = may_plan && has_room ? scheduler_.plan() : std::nullopt) {
      publish();
      runner_.submit(*plan);
      return true;
    }
    const bool has_result = scheduler_.steps_in_flight() > 0;
    if (has_result) scheduler_.retire(runner_.collect());
    publish();
    return may_plan || has_result;
  }

  bool is_done() const {
    const std::scoped_lock lock(mutex_);
    return health_ != EngineHealth::Serving && open_requests_ == 0;
  }

  // Stats go first, so that they are current for whoever an update wakes.
  void publish() {
    const SchedulerStats stats = scheduler_.stats();
    // Ever more rarely, since a damaged model fails every request.
    if (stats.non_finite > 2 * logged_non_finite_) {
      logged_non_finite_ = stats.non_finite;
      log::error(
          fmt::format("the model's logits are not finite, in {} sequences so far: the weights are damaged, "
                      "or they overflow this --dtype",
                      stats.non_finite));
    }
    {
      const std::scoped_lock lock(mutex_);
      scheduler_stats_ = stats;
    }
    if (SchedulerEvents events = scheduler_.take_events(); !events.empty())
      output_.deliver(std::move(events));
  }

  void stop_choice(RequestId id, int index) {
    commands_.post([this, id, index] { scheduler_.stop_choice(id, index); });
  }

  void end_request(RequestId id) {
    const std::scoped_lock lock(mutex_);
    --open_requests_;
    commands_.post([this, id] {
      compiling_.erase(id);
      scheduler_.cancel(id);
    });
  }

  void wake() {
    commands_.post([] {});
  }

  StepRunner& runner_;
  std::optional<grammar::Compiler> grammars_;
  EngineInfo info_;
  Scheduler scheduler_;  // Belongs to the thread in run(); the others post commands.
  std::unordered_map<RequestId, std::shared_ptr<const PreparedRequest>> compiling_;  // Likewise.
  int64_t logged_non_finite_ = 0;
  Mailbox<std::function<void()>> commands_;

  mutable std::mutex mutex_;
  EngineHealth health_ = EngineHealth::Serving;
  std::string refusal_;
  int open_requests_ = 0;
  uint64_t request_count_ = 0;
  SchedulerStats scheduler_stats_;

  OutputThread output_;  // Last, since its thread uses the above.
};

Engine::Engine(StepRunner& runner, EngineOptions options, const Tokenizer* tokenizer,
               const ChatTemplate* chat_template)
    : state_(std::make_unique<State>(
          runner, EngineInfo{.options = std::move(options),
                             .limits = runner.limits(),
                             .context_length = context_length(runner.limits(), runner.limits().window),
                             .tokenizer = tokenizer,
                             .chat_template = chat_template})) {}

Engine::~Engine() { state_->fail("the engine has stopped"); }

void Engine::run() { state_->run(); }

RequestId Engine::submit(Request request, UpdateHandler handler) {
  return state_->submit(std::move(request), std::move(handler));
}

void Engine::cancel(RequestId id) { state_->cancel(id); }
void Engine::drain() { state_->drain(); }
void Engine::fail(const std::string& reason) { state_->fail(reason); }
void Engine::clear_prefix_cache() { state_->clear_prefix_cache(); }
const EngineInfo& Engine::info() const { return state_->info(); }
EngineHealth Engine::health() const { return state_->health(); }
EngineStats Engine::stats() const { return state_->stats(); }

}  // namespace gorgon
