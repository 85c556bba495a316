#include "coordinator/api/grpc/messages.h"

#include <array>
#include <utility>

#include <fmt/core.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "coordinator/api/grpc/sampling_message.h"
#include "coordinator/request/request_json.h"
#include "coordinator/text/utf8.h"

namespace gorgon::rpc {
namespace {

using ScoreMessages = google::protobuf::RepeatedPtrField<v1::TokenScore>;
using CallMessages = google::protobuf::RepeatedPtrField<v1::ToolCall>;

void refuse_unknown_fields(const google::protobuf::Message& message) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  if (!unknown.empty()) {
    refuse(fmt::format("{} has no field number {}", message.GetTypeName(), unknown.field(0).number()));
  }
}

const std::string& checked_text(const std::string& text, std::string_view field) {
  if (utf8::valid_length(text) != text.size()) refuse(fmt::format("{} is not valid UTF-8", field));
  return text;
}

std::vector<TokenId> read_tokens(const google::protobuf::RepeatedField<int32_t>& ids) {
  return {ids.begin(), ids.end()};
}

std::vector<TokenScore> read_scores(const ScoreMessages& messages) {
  std::vector<TokenScore> scores;
  for (const v1::TokenScore& message : messages) {
    TokenScore& score = scores.emplace_back();
    score.logprob = message.logprob();
    for (const v1::TokenLogprob& other : message.top())
      score.top.push_back({other.token_id(), other.logprob()});
  }
  return scores;
}

// A serialized message is its fields in any order, so they can be added one by one.
void append_field(std::string& bytes, int number, const std::string& content) {
  using google::protobuf::internal::WireFormatLite;
  std::array<uint8_t, 16> head{};
  uint8_t* end =
      WireFormatLite::WriteTagToArray(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, head.data());
  end = google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(content.size(), end);
  bytes.append(head.data(), end).append(content);
}

void append_scores(std::string& bytes, int number, std::vector<TokenScore> scores) {
  v1::TokenScore message;
  for (TokenScore& score : scores) {
    message.Clear();
    message.set_logprob(score.logprob);
    for (const TokenLogprob& other : std::exchange(score.top, {})) {
      v1::TokenLogprob& top = *message.add_top();
      top.set_token_id(other.token);
      top.set_logprob(other.logprob);
    }
    append_field(bytes, number, message.SerializeAsString());
  }
}

std::vector<ToolCall> read_calls(const CallMessages& messages) {
  std::vector<ToolCall> calls;
  for (const v1::ToolCall& call : messages)
    calls.push_back({call.index(), call.id(), call.name(), call.arguments()});
  return calls;
}

void write_calls(const std::vector<ToolCall>& calls, CallMessages& messages) {
  for (const ToolCall& call : calls) {
    v1::ToolCall& message = *messages.Add();
    message.set_index(call.index);
    message.set_id(call.id);
    message.set_name(call.name);
    message.set_arguments(call.arguments);
  }
}

Prompt read_prompt(const v1::GenerateRequest& message) {
  if (message.has_prompt()) return message.prompt();
  if (message.has_prompt_token_ids()) return read_tokens(message.prompt_token_ids().ids());
  if (message.has_chat()) return from_message(message.chat());
  refuse("one of prompt, prompt_token_ids and chat is required");
}

}  // namespace

Chat from_message(const v1::Chat& message) {
  refuse_unknown_fields(message);
  Chat chat;
  for (const v1::ChatMessage& turn : message.messages()) {
    refuse_unknown_fields(turn);
    chat.push_back({.role = turn.role(),
                    .content = turn.content(),
                    .name = turn.name(),
                    .reasoning = turn.reasoning(),
                    .tool_calls = read_calls(turn.tool_calls()),
                    .tool_call_id = turn.tool_call_id()});
  }
  return chat;
}

Request from_message(const v1::GenerateRequest& message) {
  refuse_unknown_fields(message);
  refuse_unknown_fields(message.sampling());
  return {read_prompt(message), read_sampling(message.sampling()),
          !message.has_speculate() || message.speculate()};
}

v1::GenerateRequest to_message(const Request& request) {
  v1::GenerateRequest message;
  if (const auto* text = std::get_if<std::string>(&request.prompt)) {
    message.set_prompt(checked_text(*text, "prompt"));
  } else if (const auto* tokens = std::get_if<std::vector<TokenId>>(&request.prompt)) {
    message.mutable_prompt_token_ids()->mutable_ids()->Add(tokens->begin(), tokens->end());
  } else {
    v1::Chat& chat = *message.mutable_chat();
    for (const ChatMessage& turn : std::get<Chat>(request.prompt)) {
      v1::ChatMessage& added = *chat.add_messages();
      added.set_role(checked_text(turn.role, "a message's role"));
      added.set_content(checked_text(turn.content, "a message's content"));
      added.set_name(turn.name);
      added.set_reasoning(turn.reasoning);
      added.set_tool_call_id(turn.tool_call_id);
      write_calls(turn.tool_calls, *added.mutable_tool_calls());
    }
  }
  for (const std::string& word : request.sampling.stop) checked_text(word, "stop");
  for (const std::string& word : request.sampling.bad_words) checked_text(word, "bad_words");
  write_sampling(request.sampling, *message.mutable_sampling());
  if (!request.speculate) message.set_speculate(false);
  message.set_return_prompt_token_ids(true);
  return message;
}

Update from_message(const v1::GenerateResponse& message) {
  Update update;
  update.prompt_token_ids = read_tokens(message.prompt_token_ids());
  update.prompt_logprobs = read_scores(message.prompt_logprobs());
  for (const v1::Choice& given : message.choices()) {
    ChoiceUpdate& choice = update.choices.emplace_back();
    choice.index = given.index();
    choice.text = given.text();
    choice.reasoning = given.reasoning();
    choice.tool_calls = read_calls(given.tool_calls());
    choice.token_ids = read_tokens(given.token_ids());
    choice.logprobs = read_scores(given.logprobs());
    for (const FinishReason reason : {FinishReason::Stop, FinishReason::Length, FinishReason::ToolCalls}) {
      if (given.finish_reason() == finish_reason_name(reason)) choice.finish_reason = reason;
    }
    if (given.has_cumulative_logprob()) choice.cumulative_logprob = given.cumulative_logprob();
    if (given.has_beam_score()) choice.beam_score = given.beam_score();
  }
  const v1::Usage& usage = message.usage();
  update.usage = {.prompt_tokens = usage.prompt_tokens(),
                  .cached_tokens = usage.cached_tokens(),
                  .completion_tokens = usage.completion_tokens(),
                  .steps = usage.steps(),
                  .accepted_draft_tokens = usage.accepted_draft_tokens()};
  update.last = message.has_usage();
  return update;
}

std::string serialized(Update update) {
  std::string bytes;
  v1::GenerateResponse message;
  message.mutable_prompt_token_ids()->Add(update.prompt_token_ids.begin(), update.prompt_token_ids.end());
  append_scores(bytes, v1::GenerateResponse::kPromptLogprobsFieldNumber, std::move(update.prompt_logprobs));
  for (ChoiceUpdate& choice : update.choices) {
    v1::Choice added;
    added.set_index(choice.index);
    added.set_text(choice.text);
    added.set_reasoning(choice.reasoning);
    write_calls(choice.tool_calls, *added.mutable_tool_calls());
    added.mutable_token_ids()->Add(choice.token_ids.begin(), choice.token_ids.end());
    if (choice.finish_reason) added.set_finish_reason(finish_reason_name(*choice.finish_reason));
    if (choice.cumulative_logprob) added.set_cumulative_logprob(*choice.cumulative_logprob);
    if (choice.beam_score) added.set_beam_score(*choice.beam_score);
    std::string choice_bytes = added.SerializeAsString();
    append_scores(choice_bytes, v1::Choice::kLogprobsFieldNumber, std::move(choice.logprobs));
    append_field(bytes, v1::GenerateResponse::kChoicesFieldNumber, choice_bytes);
  }
  if (update.last) {
    v1::Usage& usage = *message.mutable_usage();
    usage.set_prompt_tokens(update.usage.prompt_tokens);
    usage.set_cached_tokens(update.usage.cached_tokens);
    usage.set_completion_tokens(update.usage.completion_tokens);
    usage.set_steps(update.usage.steps);
    usage.set_accepted_draft_tokens(update.usage.accepted_draft_tokens);
  }
  message.AppendToString(&bytes);
  return bytes;
}

}  // namespace gorgon::rpc
