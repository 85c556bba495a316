#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "coordinator/api/openai/body.h"
#include "coordinator/api/openai/logprobs.h"

// OpenAI responses.
namespace gorgon::openai {

// Writes the response to one body, either whole or as a stream of chunks. The writer must outlive the texts
// that it returns, and each must be read to its end before the next is asked for.
class ResponseWriter {
 public:
  // The tokenizer may be null; otherwise it must outlive the writer.
  ResponseWriter(ResponseFormat format, std::string model_name, const Tokenizer* tokenizer);

  const std::string& id() const { return id_; }

  // From each request's updates folded into one, in the order of the body's requests.
  JsonText whole(std::vector<Update> results);

  // Server-sent events: a chunk for each choice that has news, after one that gives a new chat choice its
  // role.
  JsonText events(size_t prompt_index, Update update);

  // The chunk that ends a stream with include_usage.
  JsonText usage_event() const;

 private:
  struct PromptState {
    ScoredTokens scored;
    Usage usage;
    std::map<int, TextCursor> cursors;  // For the choices that have begun.
  };

  PromptState& absorb(size_t prompt_index, Update& update);
  nlohmann::json envelope() const;
  JsonText event(JsonText only_choice) const;
  JsonText choice(size_t prompt_index, ChoiceUpdate update);
  JsonText prompt_members(const PromptState& prompt) const;
  nlohmann::json blank_choice(size_t prompt_index, int choice_index) const;
  nlohmann::json role_choice(size_t prompt_index, int choice_index) const;
  std::string echo_text(size_t prompt_index) const;
  nlohmann::json usage() const;

  ResponseFormat format_;
  std::string model_name_;
  const Tokenizer* tokenizer_;
  std::string id_;
  int64_t created_;
  std::map<size_t, PromptState> prompts_;
};

int http_status(ErrorCode code);

// {"error": {"message", "type", "param", "code"}}, with the type that OpenAI gives that status.
nlohmann::json error_body(int status, const std::string& message, const std::string& code = {});

nlohmann::json model_card(const std::string& name, int context_length, int64_t created);

}  // namespace gorgon::openai
