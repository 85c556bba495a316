#pragma once

#include <memory>
#include <string>
#include <vector>

#include "coordinator/engine_stats.h"
#include "coordinator/service.h"
#include "core/step.h"

namespace gorgon {

class ChatTemplate;
class Tokenizer;

struct EngineOptions {
  std::string model_name;
  std::vector<TokenId> end_tokens;  // The model's.
  bool prefix_cache = true;
  bool fixed_tree = false;       // Always verify the whole tree.
  int max_open_requests = 8192;  // Beyond these, submit() throws ResourceExhausted.
};

struct EngineInfo {
  EngineOptions options;
  StepLimits limits;
  // The most tokens that a prompt and its answer may have together: max_seq_len, or what the KV cache holds.
  int context_length = 0;
  const Tokenizer* tokenizer = nullptr;
  const ChatTemplate* chat_template = nullptr;
};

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
