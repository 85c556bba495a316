#include "coordinator/api/openai/body.h"

#include <algorithm>
#include <array>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/api/openai/messages.h"
#include "coordinator/request/request_json.h"
#include "coordinator/request/sampling_fields.h"
#include "coordinator/text/ordered_json.h"

namespace gorgon::openai {
namespace {

using nlohmann::json;

constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, for /v1/completions alone.
// Each prompt gets a copy of the sampling fields, so many prompts may not come with long lists.
constexpr size_t kMaxCopiedBytes = size_t{64} << 20U;
// Each choice gets a copy of an echoed or scored prompt, which costs the engine nothing.
constexpr double kMaxRepeatedEntries = 1 << 23;

constexpr size_t kMaxRequestIdBytes = 128;

// They cannot change the answer: labels for the sender's own books, and hints for speed.
constexpr auto kLabels =
    std::to_array<std::string_view>({"user", "metadata", "safety_identifier", "prompt_cache_key",
                                     "prompt_cache_retention", "service_tier", "store", "prediction"});

// Features that do not exist here, each with the values by which a client says that it does not use it.
bool check_absent_feature(const std::string& name, const json& value) {
  static const json kNeutralValues = json::parse(R"({
    "functions": [[]], "function_call": ["none"], "modalities": [["text"]], "audio": [], "suffix": [""],
    "spaces_between_special_tokens": [true], "verbosity": ["medium"]
  })");
  const auto neutral = kNeutralValues.find(name);
  if (neutral == kNeutralValues.end()) return false;
  if (std::find(neutral->begin(), neutral->end(), value) != neutral->end()) return true;
  refuse(neutral->empty() ? fmt::format("{} is not supported", name)
                          : fmt::format("{} is not supported, except as {}", name, neutral->front().dump()));
}

Prompt read_prompt(const json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) refuse("prompt must be a string, a list of token ids, or a list of either");
  std::vector<TokenId> tokens;
  tokens.reserve(value.size());
  for (const json& token : value) {
    if (!token.is_number()) refuse("prompt mixes token ids with other values");
    tokens.push_back(read_json<int>(token, "each token id of prompt"));
  }
  return tokens;
}

std::vector<Prompt> read_prompts(const json& value) {
  if (!value.is_array() || value.empty() || value.front().is_number()) return {read_prompt(value)};
  if (value.size() > kMaxPrompts) {
    refuse(fmt::format("prompt lists {} prompts; the limit is {}", value.size(), kMaxPrompts));
  }
  std::vector<Prompt> prompts;
  for (const json& prompt : value) prompts.push_back(read_prompt(prompt));
  return prompts;
}

void read_stream_options(const json& options, ResponseFormat& format) {
  if (!options.is_object()) refuse("stream_options must be an object");
  for (const auto& [name, value] : options.items()) {
    if (value.is_null()) continue;
    if (name == "include_usage") {
      format.include_usage = read_json<bool>(value, "stream_options.include_usage");
    } else if (name == "continuous_usage_stats") {
      format.continuous_usage = read_json<bool>(value, "stream_options.continuous_usage_stats");
    } else if (name != "include_obfuscation") {
      refuse(fmt::format("{} in stream_options is not supported", quoted_excerpt(name)));
    }
  }
}

size_t json_bytes(const SamplingParams& sampling) {
  size_t bytes = 0;
  for (const SamplingField& field : sampling_fields())
    bytes += dump_json(get_sampling_field(sampling, field)).size();
  return bytes;
}

// At least its number of tokens, but for those of a template.
size_t size_of(const Prompt& prompt) {
  if (const auto* text = std::get_if<std::string>(&prompt)) return text->size();
  if (const auto* tokens = std::get_if<std::vector<TokenId>>(&prompt)) return tokens->size();
  size_t bytes = 0;
  for (const ChatMessage& message : std::get<Chat>(prompt))
    bytes += message.role.size() + message.content.size();
  return bytes;
}

// Collects a body's fields in any order, then settles those that depend on each other.
class BodyReader {
 public:
  explicit BodyReader(Route route) : chat_(route == Route::ChatCompletions) { body_.format.route = route; }

  void read(const std::string& name, const json& value) {
    if (value.is_null() || read_input(name, value) || read_format(name, value) ||
        read_sampling(name, value) || read_alias(name, value))
      return;
    if (std::ranges::find(kLabels, name) != kLabels.end() || check_absent_feature(name, value)) return;
    refuse(fmt::format("unknown field {}", quoted_excerpt(name)));
  }

  Body finish() && {
    if (prompts_.empty()) refuse(chat_ ? "messages is required" : "prompt is required");
    settle_sampling();
    settle_format();
    check_copies();
    for (Prompt& prompt : prompts_) body_.requests.push_back({std::move(prompt), sampling_, speculate_});
    return std::move(body_);
  }

 private:
  bool read_input(const std::string& name, const json& value) {
    if (name == "model") {
      body_.model = read_json<std::string>(value, name);
    } else if (name == "messages" && chat_) {
      prompts_.emplace_back(read_chat(value));
    } else if (name == "prompt" && !chat_) {
      prompts_ = read_prompts(value);
    } else {
      return false;
    }
    return true;
  }

  bool read_format(const std::string& name, const json& value) {
    ResponseFormat& format = body_.format;
    if (name == "stream") {
      format.stream = read_json<bool>(value, name);
    } else if (name == "stream_options") {
      read_stream_options(value, format);
    } else if (name == "request_id") {
      format.request_id = read_json<std::string>(value, name);
      if (format.request_id.size() > kMaxRequestIdBytes)
        refuse(fmt::format("request_id may have at most {} bytes", kMaxRequestIdBytes));
    } else if (name == "echo") {
      format.echo = read_json<bool>(value, name);
    } else if (name == "return_token_ids") {
      format.return_token_ids = read_json<bool>(value, name);
    } else {
      return false;
    }
    return true;
  }

  bool read_sampling(const std::string& name, const json& value) {
    if (name == "logprobs" && value.is_boolean()) {
      if (value == true) sampling_.logprobs = 0;
    } else if (name == "top_logprobs") {
      top_logprobs_ = read_json<int>(value, name);
    } else if (name == "max_completion_tokens") {
      max_completion_tokens_ = read_json<int>(value, name);
    } else if (name == "best_of") {
      best_of_ = read_json<int>(value, name);
    } else if (name == "use_beam_search") {
      use_beam_search_ = read_json<bool>(value, name);
    } else if (name == "speculate") {
      speculate_ = read_json<bool>(value, name);
    } else if (const SamplingField* field = find_sampling_field(name)) {
      set_sampling_field(sampling_, *field, value);
    } else {
      return false;
    }
    return true;
  }

  // Other servers' names for what the sampling fields hold.
  bool read_alias(const std::string& name, const json& value) {
    if (name == "guided_json" || name == "guided_regex" || name == "guided_choice" ||
        name == "guided_grammar") {
      guided_[name.substr(name.find('_') + 1)] = value;
    } else if (name == "separate_reasoning") {
      sampling_.include_reasoning = read_json<bool>(value, name);
    } else if (name == "reasoning_effort" && chat_) {
      reasoning_effort_ = read_json<std::string>(value, name);
    } else {
      return false;
    }
    return true;
  }

  void settle_aliases() {
    if (!guided_.is_null()) {
      if (!sampling_.structured_outputs.empty())
        refuse("structured_outputs cannot be combined with a guided_ field");
      sampling_.structured_outputs = {dump_json(guided_)};
    }
    if (reasoning_effort_.empty()) return;
    JsonString& given = sampling_.chat_template_kwargs;
    OrderedJson variables =
        given.empty() ? OrderedJson::object() : parse_ordered_json(given, "chat_template_kwargs");
    if (!variables.is_object()) refuse("chat_template_kwargs must be an object");
    variables.emplace("reasoning_effort", OrderedJson(reasoning_effort_));
    variables.emplace("enable_thinking", reasoning_effort_ != "none");
    given = {variables.dump()};
    sampling_.include_reasoning |= reasoning_effort_ != "none";
  }

  void settle_sampling() {
    settle_aliases();
    if (max_completion_tokens_) sampling_.max_tokens = max_completion_tokens_;
    const bool unlimited = sampling_.max_tokens == -1;
    if (!chat_ && !sampling_.max_tokens) {
      sampling_.max_tokens = std::max(kDefaultCompletionTokens, sampling_.min_tokens);
    }
    if (unlimited) sampling_.max_tokens.reset();
    if (sampling_.seed == UINT64_MAX) sampling_.seed.reset();  // That is -1.
    if (use_beam_search_ && sampling_.num_beams == 1) {
      sampling_.num_beams = std::exchange(best_of_, std::nullopt).value_or(sampling_.n);
      sampling_.temperature = 0;
    }
    if (best_of_ && best_of_ != sampling_.n) refuse("best_of is not supported, except as equal to n");
    if (top_logprobs_.value_or(0) != 0) {
      if (!sampling_.logprobs) refuse("top_logprobs needs logprobs to be true");
      sampling_.logprobs = top_logprobs_;
    }
  }

  void settle_format() {
    ResponseFormat& format = body_.format;
    format.choices_per_prompt = sampling_.n;
    format.logprobs = sampling_.logprobs.has_value();
    format.prompt_logprobs = sampling_.prompt_logprobs.has_value();
    if (!format.echo) return;
    if (chat_) refuse("echo is not supported for a chat");
    if (!sampling_.prompt_logprobs) sampling_.prompt_logprobs = sampling_.logprobs;
    // The engine takes a request for no tokens only as one to score its prompt.
    if (sampling_.max_tokens == 0) sampling_.prompt_logprobs = sampling_.prompt_logprobs.value_or(0);
    for (const Prompt& prompt : prompts_) {
      const auto* text = std::get_if<std::string>(&prompt);
      format.echo_texts.push_back(text != nullptr ? std::optional(*text) : std::nullopt);
    }
  }

  void check_copies() const {
    if (prompts_.size() > 1 && prompts_.size() * json_bytes(sampling_) > kMaxCopiedBytes) {
      refuse(fmt::format("the sampling fields, once for each prompt, exceed {} bytes", kMaxCopiedBytes));
    }
    const ResponseFormat& format = body_.format;
    if (!format.echo && !format.prompt_logprobs && !format.return_token_ids) return;
    double entries = 0;
    for (const Prompt& prompt : prompts_) entries += static_cast<double>(size_of(prompt));
    if (entries * (sampling_.n - 1.0) * (sampling_.prompt_logprobs.value_or(0) + 1.0) > kMaxRepeatedEntries) {
      refuse(fmt::format("n is too large to return the prompt with each choice: over {} entries would repeat",
                         kMaxRepeatedEntries));
    }
  }

  bool chat_;
  Body body_;
  std::vector<Prompt> prompts_;
  SamplingParams sampling_;
  bool speculate_ = true;
  std::optional<int> top_logprobs_;
  std::optional<int> max_completion_tokens_;
  std::optional<int> best_of_;
  bool use_beam_search_ = false;
  std::string reasoning_effort_;
  json guided_;
};

}  // namespace

std::optional<Route> route_of(std::string_view path) {
  if (path == "/v1/completions") return Route::Completions;
  if (path == "/v1/chat/completions") return Route::ChatCompletions;
  return std::nullopt;
}

Body parse_body(Route route, const json& json_body) {
  if (!json_body.is_object()) refuse("the body must be a JSON object");
  BodyReader reader(route);
  for (const auto& [name, value] : json_body.items()) reader.read(name, value);
  return std::move(reader).finish();
}

}  // namespace gorgon::openai
