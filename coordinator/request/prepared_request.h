#pragma once

#include <memory>
#include <span>
#include <vector>

#include "coordinator/request/engine_info.h"
#include "coordinator/request/request.h"
#include "coordinator/text/calls/answer_parser.h"

namespace gorgon {

namespace grammar {
class Compilation;
}

// A request that is tokenized, valid and has its defaults filled in. The scheduler and the output share it.
struct PreparedRequest {
  std::vector<TokenId> prompt;
  SamplingParams params;
  int max_tokens = 0;  // Cut to what the context has room for, as are the caller's drafts.
  CallId call{};
  bool speculate = false;
  bool continues_prompt = false;  // False for a chat, whose answer is a text of its own.
  SamplerSettings sampler;        // Of choice 0.
  std::vector<TokenId> end_tokens;
  TokenId usual_end = kNoToken;  // If set, the only end token where a grammar allows nothing but the end.
  std::vector<std::vector<TokenId>> bad_words;
  AttentionWindow window;
  MedusaTree tree;  // Empty: the drafter's own.
  AnswerShape shape;
  std::shared_ptr<grammar::Compilation>
      grammar;  // Null if the answer is free. The scheduler needs it compiled.
  const Tokenizer* tokenizer = nullptr;

  int prompt_length() const { return static_cast<int>(prompt.size()); }
  bool uses_beams() const { return params.num_beams > 1; }
  bool is_end_token(TokenId token) const;
  // Whether it has options that may ban a token which its grammar allows. min_tokens is left aside.
  bool has_bans() const;
  // How many of the output's last tokens end it: an end token, or a stop sequence. 0 if it goes on.
  size_t ending_of(std::span<const TokenId> latest_tokens, int output_length) const;
};

// The tokens that prepare_request() would give the request's prompt, however many. Throws RequestError.
std::vector<TokenId> prompt_tokens(Request request, EngineInfo engine);

// Throws RequestError, naming the field at fault and its limit.
std::shared_ptr<const PreparedRequest> prepare_request(Request request, const EngineInfo& engine);

}  // namespace gorgon
