#include "coordinator/api/http/token_routes.h"

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/api/openai/body.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/request/request_json.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon::http {
namespace {

using nlohmann::json;

const Tokenizer& tokenizer_of(const EngineInfo& engine) {
  if (engine.tokenizer == nullptr) refuse("this model has no tokenizer");
  return *engine.tokenizer;
}

}  // namespace

json tokenize(const json& body, const EngineInfo& engine) {
  const Tokenizer& tokenizer = tokenizer_of(engine);
  const bool is_chat = body.contains("messages");
  if (!is_chat && !body.value("prompt", json()).is_string())
    refuse("give either messages, or prompt as a string");
  json fields = body;
  const json spells = fields["return_token_strs"];
  fields.erase("return_token_strs");
  openai::Body parsed =
      openai::parse_body(is_chat ? openai::Route::ChatCompletions : openai::Route::Completions, fields);
  const bool is_empty = !is_chat && body["prompt"].get_ref<const std::string&>().empty();
  const std::vector<TokenId> tokens =
      is_empty ? std::vector<TokenId>() : prompt_tokens(std::move(parsed.requests[0]), engine);

  json answer = {{"count", tokens.size()},
                 {"max_model_len", engine.context_length},
                 {"tokens", tokens},
                 {"token_strs", nullptr}};
  if (spells.is_null() || !read_json<bool>(spells, "return_token_strs")) return answer;
  json& texts = answer["token_strs"] = json::array();
  for (const TokenId token : tokens) texts.push_back(tokenizer.token_text(token));
  return answer;
}

json detokenize(const json& body, const EngineInfo& engine) {
  std::vector<TokenId> tokens;
  bool skip_special = false;
  if (!body.value("tokens", json()).is_array()) refuse("tokens must be a list of token ids");
  for (const auto& [name, value] : body.items()) {
    if (name == "tokens") {
      for (const json& token : value) tokens.push_back(read_json<int>(token, "each item of tokens"));
    } else if (name == "skip_special_tokens") {
      skip_special = read_json<bool>(value, name);
    } else if (name != "model") {
      refuse(fmt::format("unknown field {}", quoted_excerpt(name)));
    }
  }
  check_tokens("tokens", tokens, engine.limits.vocab_size);
  return {{"prompt", tokenizer_of(engine).decode(tokens, SkipSpecial{skip_special})}};
}

}  // namespace gorgon::http
