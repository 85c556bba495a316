#include <fmt/core.h>

#include "coordinator/api/grpc/messages.h"
#include "coordinator/api/grpc/sampling_message.h"
#include "coordinator/api/grpc/services.h"
#include "coordinator/api/grpc/wire.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/request/validation.h"
#include "coordinator/text/templates/chat_template.h"

namespace gorgon::rpc {
namespace {

template <Pace kPace>
Exchange read_generate(const Gateway& /*gateway*/, const std::string& bytes) {
  const auto message = parsed<v1::GenerateRequest>(bytes);
  const bool wants_prompt = message.return_prompt_token_ids() || message.sampling().has_prompt_logprobs();
  return {from_message(message), kPace, [wants_prompt](Update update) {
            if (!wants_prompt) update.prompt_token_ids.clear();
            std::vector<std::string> messages;
            messages.push_back(serialized(std::move(update)));
            return messages;
          }};
}

std::vector<TokenId> tokenize(const EngineInfo& info, const v1::TokenizeRequest& message) {
  if (!message.has_text() && !message.has_chat()) refuse("one of text and chat is required");
  if (message.has_text() && message.text().empty()) return {};
  Request request;
  request.sampling = read_sampling(message.sampling());
  if (message.has_text()) request.prompt = message.text();
  if (message.has_chat()) request.prompt = from_message(message.chat());
  if (message.has_add_special_tokens()) request.sampling.add_special_tokens = message.add_special_tokens();
  return prompt_tokens(std::move(request), info);
}

std::string detokenize(const EngineInfo& info, const v1::DetokenizeRequest& message) {
  if (info.tokenizer == nullptr) refuse("this model has no tokenizer");
  const std::vector<TokenId> tokens(message.token_ids().begin(), message.token_ids().end());
  check_tokens("token_ids", tokens, info.limits.vocab_size);
  return info.tokenizer->decode(
      tokens, SkipSpecial{!message.has_skip_special_tokens() || message.skip_special_tokens()});
}

// No context length bounds the work of these calls.
void check_text_call_size(const std::string& bytes, const char* type) {
  constexpr size_t kMaxBytes = size_t{2} << 20U;
  if (bytes.size() > kMaxBytes)
    refuse(fmt::format("a gorgon.v1.{} may have at most {} bytes", type, kMaxBytes));
}

std::string answer_tokenize(const Gateway& gateway, const std::string& bytes) {
  check_text_call_size(bytes, "TokenizeRequest");
  const std::vector<TokenId> tokens = tokenize(gateway.info(), parsed<v1::TokenizeRequest>(bytes));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  return response.SerializeAsString();
}

std::string answer_detokenize(const Gateway& gateway, const std::string& bytes) {
  check_text_call_size(bytes, "DetokenizeRequest");
  v1::DetokenizeResponse response;
  response.set_text(detokenize(gateway.info(), parsed<v1::DetokenizeRequest>(bytes)));
  return response.SerializeAsString();
}

std::string answer_vocabulary(const Gateway& gateway, const std::string& /*bytes*/) {
  const Tokenizer* tokenizer = gateway.info().tokenizer;
  if (tokenizer == nullptr) refuse("this model has no tokenizer");
  v1::GetVocabularyResponse response;
  for (TokenId token = 0; token < tokenizer->vocab_size(); ++token) {
    response.add_token_bytes(std::string(tokenizer->token_bytes(token)));
    if (tokenizer->is_special(token)) response.add_special_token_ids(token);
  }
  response.set_strips_leading_space(tokenizer->strips_leading_space());
  return response.SerializeAsString();
}

std::string answer_info(const Gateway& gateway, const std::string& /*bytes*/) {
  v1::GetInfoResponse response;
  const EngineInfo& info = gateway.info();
  response.set_model(gateway.model_name());
  response.set_version(std::string(gorgon_version()));
  response.set_ranks(gateway.deployment().ranks);
  response.set_device(gateway.deployment().device);
  response.set_vocab_size(info.limits.vocab_size);
  response.set_context_length(info.context_length);
  response.mutable_end_token_ids()->Add(info.options.end_tokens.begin(), info.options.end_tokens.end());
  response.set_has_tokenizer(info.tokenizer != nullptr);
  response.set_has_chat_template(info.chat_template != nullptr && !info.chat_template->empty());
  response.set_max_batch_size(info.limits.slot_count);
  response.set_max_tree_nodes(static_cast<int>(info.limits.node_chances.size()));
  response.set_fixed_tree(info.options.fixed_tree);

  const SchedulerStats stats = gateway.engine_stats().scheduler;
  v1::GetInfoResponse::Load& load = *response.mutable_load();
  load.set_running_requests(stats.running);
  load.set_waiting_requests(stats.waiting);
  load.set_open_calls(gateway.stats().open_calls);
  load.set_total_pages(stats.pages.total);
  load.set_free_pages(stats.pages.free);
  load.set_cached_pages(stats.pages.cached);
  load.set_used_pages(stats.pages.referenced);
  load.set_tree_nodes(stats.speculation.tree_rows);
  return response.SerializeAsString();
}

}  // namespace

std::vector<Method> gorgon_methods() {
  using enum MethodKind;
  const auto* generate = v1::GenerateRequest::descriptor();
  return {
      {"/gorgon.v1.Gorgon/Generate", Generation, generate, nullptr, read_generate<Pace::Whole>},
      {"/gorgon.v1.Gorgon/GenerateStream", Generation, generate, nullptr, read_generate<Pace::Streamed>},
      {"/gorgon.v1.Gorgon/Tokenize", Text, v1::TokenizeRequest::descriptor(), answer_tokenize},
      {"/gorgon.v1.Gorgon/Detokenize", Text, v1::DetokenizeRequest::descriptor(), answer_detokenize},
      {"/gorgon.v1.Gorgon/GetVocabulary", Text, v1::GetVocabularyRequest::descriptor(), answer_vocabulary},
      {"/gorgon.v1.Gorgon/GetInfo", Lookup, v1::GetInfoRequest::descriptor(), answer_info},
  };
}

}  // namespace gorgon::rpc
