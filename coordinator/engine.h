#pragma once

#include <memory>
#include <string>

#include "coordinator/engine_stats.h"
#include "coordinator/request/engine_info.h"
#include "coordinator/service.h"
#include "core/step.h"

namespace gorgon {

enum class EngineHealth { Serving, Draining, Stopped, Failed };

// Answers requests with a StepRunner. Every method but run() may be called from any thread.
// Prompts are tokenized on the thread that submits them; handlers run on the engine's output thread.
class Engine : public Service {
 public:
  // The runner, tokenizer and template must outlive the engine. Without a tokenizer, only prompts of
  // token ids work and all text is empty.
  Engine(StepRunner& runner, EngineOptions options, const Tokenizer* tokenizer = nullptr,
         const ChatTemplate* chat_template = nullptr);
  // run() must have returned. Requests still open end with Unavailable.
  ~Engine() override;

  // Drives the runner from this thread alone, and sleeps while there is nothing to do. Returns after
  // drain() or fail(), once every request has had its last update. If the runner throws, this does
  // what fail() does, and rethrows.
  void run();

  RequestId submit(Request request, UpdateHandler handler) override;
  void cancel(RequestId id) override;

  // Refuses new requests with Unavailable, and lets the open ones finish.
  void drain();

  // Ends all open requests with Unavailable and this reason, and refuses new ones. It works while the
  // runner hangs, and returns once the handlers have been called (at once, if called from a handler).
  void fail(const std::string& reason);

  // Requests submitted after this call find nothing that was cached before it.
  void clear_prefix_cache();

  const EngineInfo& info() const;
  EngineHealth health() const;
  EngineStats stats() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon
