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

std::string new_id(Route route) {
  thread_local std::random_device entropy;
  return fmt::format("{}-{:08x}{:08x}{:08x}", route == Route::Completions ? "cmpl" : "chatcmpl", entropy(),
                     entropy(), entropy());
}

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

ResponseWriter::ResponseWriter(ResponseFormat format, std::string model_name, const Tokenizer* tokenizer)
    : format_(std::move(format)),
      model_name_(std::move(model_name)),
      tokenizer_(tokenizer),
      id_(new_id(format_.route)),
      created_(std::time(nullptr)) {}

json ResponseWriter::whole(std::span<const Update> results) {
  json choices = json::array();
  for (size_t prompt_index = 0; prompt_index < results.size(); ++prompt_index) {
    absorb(prompt_index, results[prompt_index]);
    for (const ChoiceUpdate& update : results[prompt_index].choices)
      choices.push_back(choice(prompt_index, update));
  }
  json response = envelope(std::move(choices));
  if (format_.route == Route::ChatCompletions) {
    response["object"] = "chat.completion";
    // vLLM's clients look for a chat's prompt here.
    for (const char* name : {"prompt_token_ids", "prompt_logprobs"}) {
      const json& first = response["choices"].front();
      if (first.contains(name)) response[name] = first[name];
    }
  }
  response["usage"] = usage();
  return response;
}

std::vector<json> ResponseWriter::chunks(size_t prompt_index, const Update& update) {
  const PromptState& prompt = absorb(prompt_index, update);
  std::vector<json> chunks;
  const auto add = [&](json only_choice) {
    json& chunk = chunks.emplace_back(envelope(json::array({std::move(only_choice)})));
    if (format_.continuous_usage) {
      chunk["usage"] = usage();
    } else if (format_.include_usage) {
      chunk["usage"] = nullptr;
    }
  };
  for (const ChoiceUpdate& news : update.choices) {
    if (format_.route == Route::ChatCompletions && !prompt.cursors.contains(news.index)) {
      add(role_choice(prompt_index, news.index));
    }
    add(choice(prompt_index, news));
  }
  return chunks;
}

json ResponseWriter::usage_chunk() const {
  json chunk = envelope(json::array());
  chunk["usage"] = usage();
  return chunk;
}

ResponseWriter::PromptState& ResponseWriter::absorb(size_t prompt_index, const Update& update) {
  PromptState& prompt = prompts_[prompt_index];
  if (!update.prompt_token_ids.empty()) prompt.tokens = update.prompt_token_ids;
  if (!update.prompt_logprobs.empty()) prompt.scores = update.prompt_logprobs;
  prompt.usage = update.usage;
  return prompt;
}

json ResponseWriter::envelope(json choices) const {
  json response;
  response["id"] = id_;
  response["object"] = format_.route == Route::Completions ? "text_completion" : "chat.completion.chunk";
  response["created"] = created_;
  response["model"] = model_name_;
  response["choices"] = std::move(choices);
  return response;
}

json ResponseWriter::role_choice(size_t prompt_index, int choice_index) const {
  json entry = blank_choice(prompt_index, choice_index);
  entry["delta"]["role"] = "assistant";
  entry["delta"]["content"] = "";
  return entry;
}

json ResponseWriter::blank_choice(size_t prompt_index, int choice_index) const {
  json entry;
  entry["index"] = prompt_index * format_.choices_per_prompt + choice_index;
  entry["logprobs"] = nullptr;
  entry["finish_reason"] = nullptr;
  if (format_.return_token_ids) entry["token_ids"] = json::array();
  return entry;
}

json ResponseWriter::choice(size_t prompt_index, const ChoiceUpdate& update) {
  PromptState& prompt = prompts_.at(prompt_index);
  const auto [place, first] = prompt.cursors.try_emplace(update.index);
  TextCursor& cursor = place->second;

  json entry = blank_choice(prompt_index, update.index);
  json& logprobs = entry["logprobs"];
  if (format_.route == Route::Completions) {
    const bool echo = format_.echo && first;
    const std::string echoed = echo ? echo_text(prompt_index) : "";
    entry["text"] = echoed + update.text;
    if (format_.logprobs) {
      if (echo) append_echo_logprobs(logprobs, prompt.tokens, prompt.scores, tokenizer_, echoed, cursor);
      append_completion_logprobs(logprobs, update.token_ids, update.logprobs, tokenizer_, cursor);
    }
  } else {
    json& message = entry[format_.stream ? "delta" : "message"];
    if (!format_.stream) message["role"] = "assistant";
    message["content"] = update.text;
    if (format_.logprobs) logprobs = chat_logprobs(update.token_ids, update.logprobs, tokenizer_);
  }

  if (update.finish_reason) entry["finish_reason"] = finish_reason_name(*update.finish_reason);
  if (update.cumulative_logprob) entry["cumulative_logprob"] = *update.cumulative_logprob;
  if (update.beam_score) entry["beam_score"] = *update.beam_score;
  if (format_.return_token_ids) entry["token_ids"] = update.token_ids;
  if (format_.return_token_ids && first) entry["prompt_token_ids"] = prompt.tokens;
  if (format_.prompt_logprobs && first) {
    entry["prompt_logprobs"] = prompt_logprobs(prompt.tokens, prompt.scores, tokenizer_);
  }
  return entry;
}

std::string ResponseWriter::echo_text(size_t prompt_index) const {
  if (const auto& text = format_.echo_texts.at(prompt_index)) return *text;
  return tokenizer_ != nullptr ? tokenizer_->decode(prompts_.at(prompt_index).tokens) : "";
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
