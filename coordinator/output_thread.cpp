#include "coordinator/output_thread.h"

#include <future>
#include <string>
#include <utility>

#include "core/io/log.h"

namespace gorgon {
namespace {

double in_seconds(OutputThread::Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace

OutputThread::OutputThread(const Tokenizer* tokenizer, Listener listener)
    : tokenizer_(tokenizer), listener_(std::move(listener)), thread_([this] { loop(); }) {}

OutputThread::~OutputThread() {
  tasks_.post([this] { quit_ = true; });
  thread_.join();
}

void OutputThread::open(RequestId id, std::shared_ptr<const PreparedRequest> prepared, UpdateHandler handler,
                        Clock::time_point arrival) {
  tasks_.post([this, id, prepared = std::move(prepared), handler = std::move(handler), arrival]() mutable {
    streams_.emplace(
        id, Stream{Reply(prepared, tokenizer_), std::move(handler), prepared->params.n, arrival, {}, {}, {}});
  });
}

void OutputThread::deliver(SchedulerEvents events) {
  tasks_.post([this, events = std::move(events), time = Clock::now()]() mutable { handle(events, time); });
}

void OutputThread::abort(RequestId id, const RequestError& error) {
  tasks_.post([this, id, error] {
    if (Stream* stream = find_open(id)) hold(id, *stream, stream->reply.abort(error), Clock::now());
  });
}

void OutputThread::abort_all(const RequestError& error) {
  tasks_.post([this, error] {
    for (auto& [id, stream] : streams_) {
      if (!stream.has_ended()) hold(id, stream, stream.reply.abort(error), Clock::now());
    }
  });
}

void OutputThread::flush() {
  if (std::this_thread::get_id() == thread_.get_id()) return;
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> flushed = done->get_future();
  tasks_.post([this, done] {
    call_handlers();
    done->set_value();
  });
  flushed.wait();
}

RequestStats OutputThread::stats() const {
  const std::scoped_lock lock(mutex_);
  return published_;
}

void OutputThread::loop() {
  while (!quit_) {
    for (const std::function<void()>& task : tasks_.wait()) task();
    call_handlers();
  }
}

OutputThread::Stream* OutputThread::find_open(RequestId id) {
  const auto found = streams_.find(id);
  return found == streams_.end() || found->second.has_ended() ? nullptr : &found->second;
}

void OutputThread::handle(SchedulerEvents& events, Clock::time_point time) {
  for (const RequestId id : events.started) {
    if (const Stream* stream = find_open(id)) counted_.queue_time.observe(in_seconds(time - stream->arrival));
  }
  for (auto& [id, progress, failed_choices] : events.updates) {
    Stream* stream = find_open(id);
    if (stream == nullptr) continue;
    std::vector<int> stopped;
    Update update = stream->reply.finish(std::move(progress), failed_choices, stopped);
    for (const int index : stopped) listener_.choice_stopped(id, index);
    if (update.last || !update.choices.empty()) hold(id, *stream, std::move(update), time);
  }
}

void OutputThread::hold(RequestId id, Stream& stream, Update update, Clock::time_point time) {
  count(stream, update, time);
  if (stream.pending) {
    append(*stream.pending, std::move(update));
  } else {
    stream.pending = std::move(update);
    due_.push_back(id);
  }
}

void OutputThread::count(Stream& stream, const Update& update, Clock::time_point time) {
  if (!update.choices.empty()) {
    if (stream.first_token) {
      counted_.inter_token_latency.observe(in_seconds(time - stream.last_token));
    } else {
      stream.first_token = time;
      counted_.time_to_first_token.observe(in_seconds(time - stream.arrival));
      counted_.prompt_tokens += update.usage.prompt_tokens;
      counted_.cached_prompt_tokens += update.usage.cached_tokens;
    }
    stream.last_token = time;
  }
  for (const ChoiceUpdate& choice : update.choices) {
    counted_.generation_tokens += std::ssize(choice.token_ids);
    if (choice.finish_reason && choice.finish_reason != FinishReason::Length) ++counted_.finished_by_stop;
    if (choice.finish_reason == FinishReason::Length) ++counted_.finished_by_length;
  }
  if (update.error) {
    ++(update.error->code() == ErrorCode::Cancelled ? counted_.cancelled : counted_.failed);
  } else if (update.last) {
    ++counted_.succeeded;
    counted_.end_to_end_latency.observe(in_seconds(time - stream.arrival));
    const double later_tokens = static_cast<double>(update.usage.completion_tokens) / stream.choice_count - 1;
    if (later_tokens > 0) {
      counted_.time_per_output_token.observe(in_seconds(time - stream.first_token.value_or(time)) /
                                             later_tokens);
    }
  }
}

void OutputThread::call_handlers() {
  {
    const std::scoped_lock lock(mutex_);
    published_ = counted_;
  }
  for (const RequestId id : std::exchange(due_, {})) {
    Stream& stream = streams_.at(id);
    Update update = std::exchange(stream.pending, std::nullopt).value();
    const bool last = update.last;
    if (last) listener_.request_ended(id);
    try {
      stream.handler(std::move(update));
    } catch (const std::exception& error) {
      log::error(std::string("A request's handler failed: ") + error.what());
      abort(id, RequestError(ErrorCode::Internal, error.what()));
    }
    if (last) streams_.erase(id);
  }
}

}  // namespace gorgon
