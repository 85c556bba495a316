#include "coordinator/api/openai/response.h"

#include <algorithm>
#include <ctime>
#include <random>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon::openai {
namespace {

using nlohmann::json;

std::string new_id(const ResponseFormat& format) {
  thread_local std::random_device entropy;
  const std::string prefix = format.route == Route::Completions ? "cmpl-" : "chatcmpl-";
  if (!format.request_id.empty()) return prefix + format.request_id;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, entropy(), entropy(), entropy());
}

// Clients join the strings of a stream's pieces, so a call's id and name come only once.
json tool_calls_json(const std::vector<ToolCall>& calls, bool streamed) {
  json list;
  for (const ToolCall& call : calls) {
    json& entry = list.emplace_back();
    if (streamed) entry["index"] = call.index;
    entry["function"]["arguments"] = call.arguments;
    if (call.id.empty()) continue;
    entry["id"] = call.id;
    entry["type"] = "function";
    entry["function"]["name"] = call.name;
  }
  return list;
}

// vLLM has renamed this field, and clients know either name.
void add_reasoning(json& holder, const std::string& reasoning) {
  if (!reasoning.empty()) holder["reasoning"] = holder["reasoning_content"] = reasoning;
}

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

// An object with members, without its closing brace, so that more may follow.
JsonText opened(const json& object) {
  const std::string text = dump_json(object);
  JsonText out;
  out << std::string_view(text).substr(0, text.size() - 1);
  return out;
}

JsonText as_text(const json& value) {
  JsonText out;
  out << dump_json(value);
  return out;
}

ScoredTokens owning(std::vector<TokenId> tokens, std::vector<TokenScore> scores) {
  const auto owner = std::make_shared<std::pair<std::vector<TokenId>, std::vector<TokenScore>>>(
      std::move(tokens), std::move(scores));
  return {owner->first, owner->second, owner};
}

}  // namespace

ResponseWriter::ResponseWriter(ResponseFormat format, std::string model_name, const Tokenizer* tokenizer)
    : format_(std::move(format)),
      model_name_(std::move(model_name)),
      tokenizer_(tokenizer),
      id_(new_id(format_)),
      created_(std::time(nullptr)) {}

JsonText ResponseWriter::whole(std::vector<Update> results) {
  const auto choices = std::make_shared<std::vector<std::pair<size_t, ChoiceUpdate>>>();
  for (size_t prompt_index = 0; prompt_index < results.size(); ++prompt_index) {
    absorb(prompt_index, results[prompt_index]);
    for (ChoiceUpdate& update : std::exchange(results[prompt_index].choices, {})) {
      choices->emplace_back(prompt_index, std::move(update));
    }
  }
  const bool chat = format_.route == Route::ChatCompletions;
  json head = envelope();
  if (chat) head["object"] = "chat.completion";
  head["usage"] = usage();
  JsonText out = opened(head);
  if (chat) out << prompt_members(prompts_.at(0));  // vLLM's clients look for a chat's prompt here.
  (out << R"(,"choices":[)").items(choices->size(), [this, choices](size_t index, JsonText& item) {
    auto& [prompt_index, update] = (*choices)[index];
    item << choice(prompt_index, std::move(update));
  }) << "]}";
  return out;
}

JsonText ResponseWriter::events(size_t prompt_index, Update update) {
  const PromptState& prompt = absorb(prompt_index, update);
  JsonText out;
  for (ChoiceUpdate& news : update.choices) {
    if (format_.route == Route::ChatCompletions && !prompt.cursors.contains(news.index)) {
      out << event(as_text(role_choice(prompt_index, news.index)));
    }
    // As a list of one, so that an echo is copied for one choice at a time.
    out.items(1, [this, prompt_index, later = std::move(news)](size_t /*index*/, JsonText& item) mutable {
      item << event(choice(prompt_index, std::move(later)));
    });
  }
  return out;
}

JsonText ResponseWriter::usage_event() const {
  json chunk = envelope();
  chunk["choices"] = json::array();
  chunk["usage"] = usage();
  JsonText out;
  out << "data: " << dump_json(chunk) << "\n\n";
  return out;
}

ResponseWriter::PromptState& ResponseWriter::absorb(size_t prompt_index, Update& update) {
  PromptState& prompt = prompts_[prompt_index];
  if (!update.prompt_token_ids.empty()) {
    prompt.scored = owning(std::move(update.prompt_token_ids), std::move(update.prompt_logprobs));
  }
  prompt.usage = update.usage;
  return prompt;
}

json ResponseWriter::envelope() const {
  json response;
  response["id"] = id_;
  response["object"] = format_.route == Route::Completions ? "text_completion" : "chat.completion.chunk";
  response["created"] = created_;
  response["model"] = model_name_;
  return response;
}

// JSON on one line: no text can break out of its event.
JsonText ResponseWriter::event(JsonText only_choice) const {
  json chunk = envelope();
  if (format_.continuous_usage) {
    chunk["usage"] = usage();
  } else if (format_.include_usage) {
    chunk["usage"] = nullptr;
  }
  JsonText out;
  out << "data: " << opened(chunk) << R"(,"choices":[)" << std::move(only_choice) << "]}\n\n";
  return out;
}

json ResponseWriter::role_choice(size_t prompt_index, int choice_index) const {
  json entry = blank_choice(prompt_index, choice_index);
  entry["delta"]["role"] = "assistant";
  entry["delta"]["content"] = "";
  entry["logprobs"] = nullptr;
  if (format_.return_token_ids) entry["token_ids"] = json::array();
  return entry;
}

json ResponseWriter::blank_choice(size_t prompt_index, int choice_index) const {
  json entry;
  entry["index"] = prompt_index * format_.choices_per_prompt + choice_index;
  entry["finish_reason"] = nullptr;
  return entry;
}

JsonText ResponseWriter::choice(size_t prompt_index, ChoiceUpdate update) {
  PromptState& prompt = prompts_.at(prompt_index);
  const auto [place, first] = prompt.cursors.try_emplace(update.index);
  TextCursor& cursor = place->second;
  const ScoredTokens answer = owning(std::move(update.token_ids), std::move(update.logprobs));

  json entry = blank_choice(prompt_index, update.index);
  JsonText logprobs;
  if (format_.route == Route::Completions) {
    const bool echo = format_.echo && first;
    const std::string echoed = echo ? echo_text(prompt_index) : "";
    entry["text"] = echoed + update.text;
    add_reasoning(entry, update.reasoning);
    if (format_.logprobs) {
      logprobs =
          completion_logprobs(echo ? prompt.scored : ScoredTokens{}, echoed, answer, tokenizer_, cursor);
    }
  } else {
    json& message = entry[format_.stream ? "delta" : "message"];
    if (!format_.stream) message["role"] = "assistant";
    message["content"] = update.text.empty() && !update.tool_calls.empty() ? json() : json(update.text);
    if (!update.tool_calls.empty())
      message["tool_calls"] = tool_calls_json(update.tool_calls, format_.stream);
    add_reasoning(message, update.reasoning);
    if (format_.logprobs) logprobs = chat_logprobs(answer, tokenizer_);
  }
  if (!format_.logprobs) logprobs << "null";

  if (update.finish_reason) entry["finish_reason"] = finish_reason_name(*update.finish_reason);
  if (update.cumulative_logprob) entry["cumulative_logprob"] = *update.cumulative_logprob;
  if (update.beam_score) entry["beam_score"] = *update.beam_score;
  JsonText out = opened(entry);
  out << R"(,"logprobs":)" << std::move(logprobs);
  if (format_.return_token_ids) out << R"(,"token_ids":)" << token_ids(answer);
  if (first) out << prompt_members(prompt);
  out << "}";
  return out;
}

// Each begins with a comma.
JsonText ResponseWriter::prompt_members(const PromptState& prompt) const {
  JsonText out;
  if (format_.return_token_ids) out << R"(,"prompt_token_ids":)" << token_ids(prompt.scored);
  if (format_.prompt_logprobs) out << R"(,"prompt_logprobs":)" << prompt_logprobs(prompt.scored, tokenizer_);
  return out;
}

std::string ResponseWriter::echo_text(size_t prompt_index) const {
  if (const auto& text = format_.echo_texts.at(prompt_index)) return *text;
  return tokenizer_ != nullptr ? tokenizer_->decode(prompts_.at(prompt_index).scored.tokens) : "";
}

json ResponseWriter::usage() const {
  const auto total = [&](int Usage::*count) {
    int64_t sum = 0;
    for (const auto& [index, prompt] : prompts_) sum += prompt.usage.*count;
    return sum;
  };
  json usage;
  usage["prompt_tokens"] = total(&Usage::prompt_tokens);
  usage["completion_tokens"] = total(&Usage::completion_tokens);
  usage["total_tokens"] = total(&Usage::prompt_tokens) + total(&Usage::completion_tokens);
  usage["prompt_tokens_details"]["cached_tokens"] = total(&Usage::cached_tokens);
  usage["steps"] = total(&Usage::steps);
  usage["accepted_draft_tokens"] = total(&Usage::accepted_draft_tokens);
  return usage;
}

int http_status(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument:
      return 400;
    case ErrorCode::ResourceExhausted:
      return 429;
    case ErrorCode::Cancelled:
      return 499;
    case ErrorCode::Unavailable:
      return 503;
    case ErrorCode::Internal:
      break;
  }
  return 500;
}

json error_body(int status, const std::string& message, const std::string& code) {
  json body;
  json& error = body["error"];
  error["message"] = message;
  error["type"] = error_type(status);
  error["param"] = nullptr;
  error["code"] = code.empty() ? json() : json(code);
  return body;
}

json model_card(const std::string& name, int context_length, int64_t created) {
  json card;
  card["id"] = name;
  card["object"] = "model";
  card["created"] = created;
  card["owned_by"] = "gorgon";
  card["max_model_len"] = context_length;
  return card;
}

}  // namespace gorgon::openai
