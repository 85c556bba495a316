#include "coordinator/request/prepared_request.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "coordinator/request/constraint.h"
#include "coordinator/request/request_bytes.h"
#include "coordinator/request/sampling_fields.h"
#include "coordinator/request/tree_and_window.h"
#include "coordinator/request/validation.h"
#include "coordinator/text/grammar/compiler.h"
#include "coordinator/text/templates/chat_template.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

constexpr size_t kUsualTokenBytes = 8;  // Few texts have more.
constexpr size_t kSliceBytes = size_t{32} << 10U;
constexpr size_t kTokensLostToACut = 16;

const Tokenizer& tokenizer_for(std::string_view field, const EngineInfo& engine) {
  if (engine.tokenizer == nullptr)
    refuse(fmt::format("{} needs a tokenizer, and this model has none", field));
  return *engine.tokenizer;
}

// Encoding megabytes of text takes long, and thirty times their size in memory. So a text that is unlikely to
// fit is first counted in slices, only as far as it takes to show that.
void check_text_size(std::string_view text, const Tokenizer& tokenizer, size_t context,
                     const Caller& caller) {
  if (text.size() <= std::max(context * kUsualTokenBytes, kSliceBytes) &&
      text.size() <= context * tokenizer.max_token_bytes()) {
    return;
  }
  size_t tokens = 0;
  for (std::string_view rest = text; !rest.empty();) {
    if (tokens + rest.size() / tokenizer.max_token_bytes() > context) {
      refuse(fmt::format("prompt is too long: {} bytes cannot fit the context length of {} tokens",
                         text.size(), context));
    }
    if (caller.gone.stop_requested()) throw RequestError(ErrorCode::Cancelled, "the client has gone");
    const size_t bytes = std::max<size_t>(utf8::valid_length(rest.substr(0, kSliceBytes)), 1);
    const size_t count = tokenizer.encode(rest.substr(0, bytes), AddSpecial::No).size();
    tokens += count - std::min(count, kTokensLostToACut);
    rest.remove_prefix(bytes);
  }
}

void check_utf8(std::string_view field, std::string_view text) {
  const size_t valid = utf8::valid_length(text);
  if (valid < text.size()) refuse(fmt::format("{} is not UTF-8 at byte {}", field, valid));
}

ChatOptions chat_options(const Request& request) {
  const SamplingParams& params = request.sampling;
  const bool opens_turn = params.add_generation_prompt.value_or(!params.continue_final_message);
  if (opens_turn && params.continue_final_message)
    refuse("continue_final_message cannot be combined with add_generation_prompt");
  return {GenerationPrompt{opens_turn}, params.continue_final_message, params.tools,
          params.chat_template_kwargs, request.caller.gone};
}

std::vector<TokenId> encode_prompt(Request& request, const EngineInfo& engine) {
  const std::optional<bool> add_special = request.sampling.add_special_tokens;
  if (const auto* text = std::get_if<std::string>(&request.prompt)) {
    if (text->empty()) refuse("prompt is empty; it needs at least 1 token");
    const Tokenizer& tokenizer = tokenizer_for("prompt as text", engine);
    check_utf8("prompt", *text);
    check_text_size(*text, tokenizer, engine.context_length, request.caller);
    return tokenizer.encode(*text, AddSpecial{add_special.value_or(true)});
  }
  if (const auto* chat = std::get_if<Chat>(&request.prompt)) {
    if (chat->empty()) refuse("chat is empty; it needs at least 1 message");
    const Tokenizer& tokenizer = tokenizer_for("chat", engine);
    for (const ChatMessage& message : *chat) {
      check_utf8("a chat message's role", message.role);
      check_utf8("a chat message's content", message.content);
    }
    const ChatTemplate layout = engine.chat_template != nullptr ? *engine.chat_template : ChatTemplate();
    const std::string text = layout.render(*chat, chat_options(request));
    check_text_size(text, tokenizer, engine.context_length, request.caller);
    return layout.encode_rendered(text, AddSpecial{add_special.value_or(false)});
  }
  if (add_special.value_or(false)) refuse("add_special_tokens cannot be true for a prompt of token ids");
  return std::get<std::vector<TokenId>>(std::move(request.prompt));
}

template <class Item>
void sort_unique(std::vector<Item>& items) {
  std::ranges::sort(items);
  items.erase(std::unique(items.begin(), items.end()), items.end());
}

std::vector<TokenId> end_tokens_of(const SamplingParams& params, const EngineInfo& engine) {
  std::vector<TokenId> tokens = params.stop_token_ids;
  if (!params.ignore_eos) {
    std::ranges::copy_if(engine.options.end_tokens, std::back_inserter(tokens),
                         [&](TokenId token) { return token >= 0 && token < engine.limits.vocab_size; });
  }
  sort_unique(tokens);
  check_count("stop_token_ids, with the model's end tokens,", tokens.size(), kMaxEndTokens);
  return tokens;
}

// A word has other tokens after a space than at the start of a line, so both spellings are banned.
std::vector<std::vector<TokenId>> encode_bad_words(const SamplingParams& params, const EngineInfo& engine) {
  IntLists spellings = params.bad_token_sequences;
  for (const std::string& word : params.bad_words) {
    const Tokenizer& tokenizer = tokenizer_for("bad_words", engine);
    spellings.push_back(tokenizer.encode(word, AddSpecial::No));
    if (!word.starts_with(' ')) spellings.push_back(tokenizer.encode(" " + word, AddSpecial::No));
  }
  sort_unique(spellings);
  size_t token_count = 0;
  for (const std::vector<TokenId>& spelling : spellings) {
    if (spelling.empty()) refuse("bad_words has a word that gives no tokens");
    check_tokens("bad_words", spelling, engine.limits.vocab_size);
    token_count += spelling.size();
  }
  check_count("bad_token_sequences, with two for each of bad_words,", spellings.size(), kMaxBadWords);
  if (token_count > kMaxBadWordTokens) {
    refuse(fmt::format("bad_words give {} tokens, with and without a leading space{}; the limit is {}",
                       token_count, params.bad_token_sequences.empty() ? "" : " and with bad_token_sequences",
                       kMaxBadWordTokens));
  }
  return spellings;
}

int token_limit(const PreparedRequest& prepared, int context) {
  const int room = context - prepared.prompt_length();
  const int limit = std::min(prepared.params.max_tokens.value_or(room), room);
  if (limit < 0 || (limit == 0 && prepared.params.max_tokens != 0)) {
    refuse(
        fmt::format("prompt is too long: {} tokens leave no room for an answer in the context length of {}",
                    prepared.prompt_length(), context));
  }
  if (prepared.params.min_tokens > limit) {
    refuse(
        fmt::format("min_tokens must be at most {}, the most that max_tokens and the context allow; got {}",
                    limit, prepared.params.min_tokens));
  }
  return limit;
}

void cut_drafts(SamplingParams& params, size_t count, size_t vocab_size) {
  if (params.draft_token_ids.size() <= count) return;
  params.draft_token_ids.resize(count);
  if (!params.draft_logits.empty()) params.draft_logits.resize(count * vocab_size);
}

uint64_t random_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

// A model may have several end tokens. The one that ended the prompt's last turn ends an answer too.
TokenId usual_end_of(const PreparedRequest& prepared, const EngineInfo& engine) {
  if (prepared.params.ignore_eos || prepared.has_bans()) return kNoToken;
  const std::vector<TokenId>& ends = engine.options.end_tokens;
  const auto last =
      std::find_first_of(prepared.prompt.rbegin(), prepared.prompt.rend(), ends.begin(), ends.end());
  return last == prepared.prompt.rend() ? kNoToken : *last;
}

void constrain(PreparedRequest& prepared, bool is_chat, const EngineInfo& engine) {
  const SamplingParams& params = prepared.params;
  Constraint constraint = constraint_of(params, prepared.prompt, is_chat, engine);
  prepared.shape = std::move(constraint.shape);
  prepared.tokenizer = engine.tokenizer;
  if (!constraint.rule) return;
  if (!params.draft_token_ids.empty()) refuse("draft_token_ids cannot be combined with constrained output");
  if (prepared.end_tokens.empty())
    refuse("constrained output needs a token to end with: leave ignore_eos off, or set stop_token_ids");
  prepared.usual_end = usual_end_of(prepared, engine);
  prepared.grammar = engine.grammars->compile(std::move(*constraint.rule));
}

SamplerSettings sampler_of(const PreparedRequest& prepared) {
  const SamplingParams& params = prepared.params;
  SamplerSettings sampler{.seed = params.seed ? *params.seed : random_seed(),
                          .prompt_length = prepared.prompt_length(),
                          .min_tokens = params.min_tokens,
                          .temperature = params.temperature,
                          .top_k = params.top_k,
                          .top_p = params.top_p,
                          .min_p = params.min_p,
                          .top_p_decay = params.top_p_decay,
                          .top_p_min = params.top_p_min,
                          .top_p_reset_id = params.top_p_reset_id,
                          .repetition_penalty = params.repetition_penalty,
                          .presence_penalty = params.presence_penalty,
                          .frequency_penalty = params.frequency_penalty,
                          .no_repeat_ngram_size = params.no_repeat_ngram_size,
                          .logprobs = params.logprobs.value_or(kNoLogprobs),
                          .prompt_logprobs = params.prompt_logprobs.value_or(kNoLogprobs),
                          .draft_threshold = params.draft_acceptance_threshold.value_or(0),
                          .penalize_prompt = params.penalize_prompt,
                          .normalize_logprobs = params.normalize_logprobs,
                          .acceptance = params.acceptance};
  if (prepared.uses_beams()) {
    // One beam may give all the next ones, after each of the end tokens.
    const size_t candidates = params.num_beams + prepared.end_tokens.size();
    check_count("num_beams, with one more for each end token,", candidates, kMaxTopLogprobs);
    sampler.temperature = 0;
    sampler.logprobs = std::max(sampler.logprobs, static_cast<int>(candidates));
    sampler.score_processed = true;
  }
  return sampler;
}

}  // namespace

bool PreparedRequest::is_end_token(TokenId token) const {
  return std::ranges::binary_search(end_tokens, token);
}

bool PreparedRequest::has_bans() const {
  return !params.logit_bias.empty() || !bad_words.empty() || params.no_repeat_ngram_size > 0;
}

size_t PreparedRequest::ending_of(std::span<const TokenId> latest_tokens, int output_length) const {
  if (latest_tokens.empty()) return 0;
  size_t longest = is_end_token(latest_tokens.back()) ? 1 : 0;
  if (output_length <= params.min_tokens) return longest;
  for (const std::vector<TokenId>& stop : params.stop_token_sequences) {
    if (stop.size() <= latest_tokens.size() && std::ranges::equal(stop, latest_tokens.last(stop.size())))
      longest = std::max(longest, stop.size());
  }
  return longest;
}

std::vector<TokenId> prompt_tokens(Request request, EngineInfo engine) {
  engine.context_length = std::numeric_limits<int>::max();
  return encode_prompt(request, engine);
}

std::shared_ptr<const PreparedRequest> prepare_request(Request request, const EngineInfo& engine) {
  const int vocab_size = engine.limits.vocab_size;
  apply_defaults(request.sampling, engine.options.sampling_defaults);
  settle_off_values(request.sampling);
  validate(request.sampling, vocab_size);
  if (!request.sampling.stop.empty()) tokenizer_for("stop", engine);

  const auto prepared = std::make_shared<PreparedRequest>();
  const bool is_chat = std::holds_alternative<Chat>(request.prompt);
  prepared->continues_prompt = !is_chat || request.sampling.continue_final_message;
  const bool given_as_ids = std::holds_alternative<std::vector<TokenId>>(request.prompt);
  prepared->prompt = encode_prompt(request, engine);
  if (prepared->prompt.empty()) refuse("prompt is empty; it needs at least 1 token");
  prepared->params = std::move(request.sampling);
  prepared->window = window_for(prepared->params, engine.limits);
  prepared->tree = own_tree(prepared->params, engine.limits);
  // Other sinks may need a page more than the engine's own.
  const int context = prepared->window == engine.limits.window
                          ? engine.context_length
                          : std::min(engine.context_length, context_length(engine.limits, prepared->window));
  prepared->max_tokens = token_limit(*prepared, context);
  check_tokens(given_as_ids ? "prompt_token_ids" : "prompt, once tokenized,", prepared->prompt, vocab_size);
  cut_drafts(prepared->params, prepared->max_tokens, vocab_size);
  prepared->call = request.caller.call;
  prepared->speculate = request.speculate && !prepared->uses_beams() && prepared->tree.size() != 1;
  prepared->end_tokens = end_tokens_of(prepared->params, engine);
  prepared->bad_words = encode_bad_words(prepared->params, engine);
  prepared->sampler = sampler_of(*prepared);
  constrain(*prepared, is_chat, engine);
  if (request.caller.admit) request.caller.admit(cost_of(*prepared));
  return prepared;
}

}  // namespace gorgon
