#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <variant>
#include <vector>

#include "core/errors.h"
#include "core/sampling_params.h"
#include "core/step.h"

// The one request type. Every protocol and command is an adapter over it.
namespace gorgon {

// In updates, a call's first piece has its id and name, and each piece some of its arguments.
struct ToolCall {
  int index = 0;  // Among its choice's calls.
  std::string id = {};
  std::string name = {};
  std::string arguments = {};  // JSON.
};

struct ChatMessage {
  std::string role = {};
  std::string content = {};
  bool has_content = true;
  std::vector<std::string> parts = {};  // If the content came in parts, which it then holds as lines.
  std::string name = {};
  std::string reasoning = {};
  std::vector<ToolCall> tool_calls = {};
  std::string tool_call_id = {};
  std::string other_fields = {};  // A JSON object, or empty.
};

using Chat = std::vector<ChatMessage>;
using Prompt = std::variant<std::string, std::vector<TokenId>, Chat>;

// Calls share the seats evenly. Within one call, requests run in the order of their arrival.
enum class CallId : uint64_t {};

// What a request takes of rank 0's memory.
struct RequestCost {
  size_t held_bytes = 0;          // Until it ends.
  size_t least_answer_bytes = 0;  // Of all its updates together, however early it may stop.
};

// Who sent a request to an engine in this process.
struct Caller {
  CallId call{};
  std::stop_token gone{};  // Ends the work of preparing the request.
  // Called before the request is queued. It refuses the request by throwing RequestError.
  std::function<void(RequestCost)> admit{};
};

struct Request {
  Prompt prompt;
  SamplingParams sampling;
  bool speculate = true;  // False verifies no drafts for this request.
  Caller caller{};
};

enum class FinishReason { Stop, Length, ToolCalls };

// What is new in one choice. `text` is whole UTF-8.
struct ChoiceUpdate {
  int index = 0;
  std::string text;
  std::vector<TokenId> token_ids;    // An end token is included here, though not in the text.
  std::vector<TokenScore> logprobs;  // One for each token, if asked for.
  std::optional<FinishReason> finish_reason;
  std::optional<double> cumulative_logprob;  // With the finish, for logprobs and beams.
  std::optional<double> beam_score;          // With the finish, for beams.
  std::string reasoning = {};
  std::vector<ToolCall> tool_calls = {};
};

struct Usage {
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int completion_tokens = 0;
  int steps = 0;                  // Forward passes that produced this request's tokens.
  int accepted_draft_tokens = 0;  // Of the caller's draft_token_ids.
};

struct Update {
  // These two come once, with the first update. The first prompt token has no score, so there is one fewer.
  std::vector<TokenId> prompt_token_ids;
  std::vector<TokenScore> prompt_logprobs;
  std::vector<ChoiceUpdate> choices;
  Usage usage;                        // So far.
  bool last = false;                  // Set on exactly one update of every submitted request.
  std::optional<RequestError> error;  // Only with `last`.
};

// Folds a later update into an earlier one, merging choices by index and keeping them sorted by it.
void append(Update& whole, Update later);

}  // namespace gorgon
