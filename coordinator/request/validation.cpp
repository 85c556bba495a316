#include "coordinator/request/validation.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "coordinator/text/utf8.h"
#include "core/attention_window.h"
#include "core/errors.h"

namespace gorgon {
namespace {

constexpr float kMaxTemperature = 100;
constexpr float kMaxBias = 100;
constexpr float kMinRepetitionPenalty = 0.01F;  // Logits are divided by it, and must stay finite.
constexpr float kMaxRepetitionPenalty = 100;
constexpr int kMaxNgramSize = 256;  // Every row may compare this many tokens at each position of its past.
constexpr float kMaxCountPenalty = 2;
constexpr float kMaxBeamWeight = 10;

// Every comparison here is written so that NaN fails it.
template <class Number>
void check_range(std::string_view field, Number value, std::type_identity_t<Number> low,
                 std::type_identity_t<Number> high) {
  if (value >= low && value <= high) return;
  refuse(fmt::format("{} must be from {} to {}; got {}", field, low, high, value));
}

void check_positive(std::string_view field, float value, float high) {
  if (value > 0 && value <= high) return;
  refuse(fmt::format("{} must be above 0 and at most {}; got {}", field, high, value));
}

void check_not_negative(std::string_view field, int value) {
  if (value < 0) refuse(fmt::format("{} must be at least 0; got {}", field, value));
}

void check_phrases(std::string_view field, const std::vector<std::string>& phrases, size_t limit) {
  check_count(field, phrases.size(), limit);
  for (const std::string& phrase : phrases) {
    if (phrase.empty() || phrase.size() > kMaxPhraseBytes) {
      refuse(fmt::format("{} must hold strings of 1 to {} bytes; one has {}", field, kMaxPhraseBytes,
                         phrase.size()));
    }
    if (utf8::valid_length(phrase) < phrase.size()) refuse(fmt::format("{} must hold valid UTF-8", field));
  }
}

void check_lists(std::string_view field, const IntLists& lists, size_t most_lists, size_t longest) {
  check_count(field, lists.size(), most_lists);
  for (const std::vector<int32_t>& list : lists) {
    if (list.empty() || list.size() > longest)
      refuse(fmt::format("{} must hold lists of 1 to {} numbers; one has {}", field, longest, list.size()));
  }
}

struct FieldUse {
  std::string_view field;
  bool used;
};

void forbid(std::initializer_list<FieldUse> uses, std::string_view why) {
  for (const FieldUse& use : uses) {
    if (use.used) refuse(fmt::format("{} {}", use.field, why));
  }
}

void check_distribution(const SamplingParams& params, int vocab_size) {
  check_range("temperature", params.temperature, 0, kMaxTemperature);
  check_not_negative("top_k", params.top_k);
  check_positive("top_p", params.top_p, 1);
  check_range("min_p", params.min_p, 0, 1);
  check_positive("top_p_decay", params.top_p_decay, 1);
  check_positive("top_p_min", params.top_p_min, 1);
  check_range("top_p_reset_id", params.top_p_reset_id, kNoToken, vocab_size - 1);
  const SamplingParams defaults;
  if (params.top_p_decay == 1) {
    forbid({{"top_p_min", params.top_p_min != defaults.top_p_min},
            {"top_p_reset_id", params.top_p_reset_id != defaults.top_p_reset_id}},
           "needs top_p_decay below 1");
  } else if (params.top_p_min > params.top_p) {
    refuse(fmt::format("top_p_min must be at most top_p, {}; got {}", params.top_p, params.top_p_min));
  }
}

void check_penalties(const SamplingParams& params, int vocab_size) {
  check_range("repetition_penalty", params.repetition_penalty, kMinRepetitionPenalty, kMaxRepetitionPenalty);
  check_range("presence_penalty", params.presence_penalty, -kMaxCountPenalty, kMaxCountPenalty);
  check_range("frequency_penalty", params.frequency_penalty, -kMaxCountPenalty, kMaxCountPenalty);
  check_range("no_repeat_ngram_size", params.no_repeat_ngram_size, 0, kMaxNgramSize);
  check_phrases("bad_words", params.bad_words, kMaxBadWords / 2);  // Each has two spellings.
  check_lists("bad_token_sequences", params.bad_token_sequences, kMaxBadWords, kMaxBadWordTokens);
  for (const auto& tokens : params.bad_token_sequences)
    check_tokens("bad_token_sequences", tokens, vocab_size);

  check_count("logit_bias", params.logit_bias.size(), kMaxLogitBiases);
  std::vector<TokenId> biased;
  for (const auto& [token, bias] : params.logit_bias) {
    const bool bans = bias == -std::numeric_limits<float>::infinity();
    if (!bans) check_range("logit_bias", bias, -kMaxBias, kMaxBias);
    biased.push_back(token);
  }
  check_tokens("logit_bias", biased, vocab_size);
  std::ranges::sort(biased);
  if (const auto twice = std::ranges::adjacent_find(biased); twice != biased.end()) {
    refuse(fmt::format("logit_bias may name a token once, and names {} twice", *twice));
  }
}

void check_output(const SamplingParams& params, int vocab_size) {
  check_not_negative("max_tokens", params.max_tokens.value_or(0));
  check_not_negative("min_tokens", params.min_tokens);
  check_range("n", params.n, 1, kMaxChoices);
  check_phrases("stop", params.stop, kMaxStopStrings);
  check_tokens("stop_token_ids", params.stop_token_ids, vocab_size);
  check_lists("stop_token_sequences", params.stop_token_sequences, kMaxStopStrings, kMaxStopTokens);
  for (const auto& tokens : params.stop_token_sequences)
    check_tokens("stop_token_sequences", tokens, vocab_size);
  check_range("logprobs", params.logprobs.value_or(0), 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", params.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
  if (params.normalize_logprobs && !params.logprobs) refuse("normalize_logprobs needs logprobs");
  if (params.max_tokens == 0 && !params.prompt_logprobs) {
    refuse("max_tokens must be at least 1, unless prompt_logprobs is set; got 0");
  }
}

void check_beams(const SamplingParams& params) {
  check_range("num_beams", params.num_beams, 1, kMaxBeams);
  check_range("length_penalty", params.length_penalty, -kMaxBeamWeight, kMaxBeamWeight);
  check_range("beam_diversity_rate", params.beam_diversity_rate, -kMaxBeamWeight, kMaxBeamWeight);
  const SamplingParams defaults;
  if (params.num_beams == 1) {
    forbid({{"length_penalty", params.length_penalty != defaults.length_penalty},
            {"early_stopping", params.early_stopping != defaults.early_stopping},
            {"beam_diversity_rate", params.beam_diversity_rate != defaults.beam_diversity_rate}},
           "needs num_beams of at least 2");
    return;
  }
  if (params.n > params.num_beams) {
    refuse(fmt::format("n must be at most num_beams, {}; got {}", params.num_beams, params.n));
  }
  forbid({{"temperature other than 0 or 1", params.temperature != 0 && params.temperature != 1},
          {"top_k", params.top_k != defaults.top_k},
          {"top_p", params.top_p != defaults.top_p},
          {"min_p", params.min_p != defaults.min_p},
          {"top_p_decay", params.top_p_decay != defaults.top_p_decay},
          {"max_tokens of 0", params.max_tokens == 0},
          {"stop", !params.stop.empty()},
          {"stop_token_sequences", !params.stop_token_sequences.empty()},
          {"normalize_logprobs", params.normalize_logprobs},
          {"acceptance typical", params.acceptance == Acceptance::Typical},
          {"draft_token_ids", !params.draft_token_ids.empty()}},
         "cannot be combined with num_beams above 1");
}

void check_draft_logits(const SamplingParams& params, size_t vocab_size) {
  const std::span<const float> logits = params.draft_logits;
  if (logits.size() != params.draft_token_ids.size() * vocab_size) {
    refuse(fmt::format("draft_logits must have {} values for each of the {} draft_token_ids; got {} in all",
                       vocab_size, params.draft_token_ids.size(), logits.size()));
  }
  if (!std::ranges::all_of(logits,
                           [](float logit) { return logit < std::numeric_limits<float>::infinity(); })) {
    refuse("draft_logits must be finite or -inf");
  }
  for (size_t row = 0; row < params.draft_token_ids.size(); ++row) {
    if (std::isinf(logits[row * vocab_size + params.draft_token_ids[row]])) {
      refuse(fmt::format("draft_logits give draft {} no chance: its own logit must be finite", row));
    }
  }
}

void check_drafts(const SamplingParams& params, int vocab_size) {
  check_tokens("draft_token_ids", params.draft_token_ids, vocab_size);
  if (!params.draft_logits.empty()) check_draft_logits(params, vocab_size);
  if (params.draft_acceptance_threshold) {
    check_positive("draft_acceptance_threshold", *params.draft_acceptance_threshold, 1);
    if (params.draft_logits.empty()) refuse("draft_acceptance_threshold needs draft_logits");
  }
  if (params.draft_token_ids.empty()) return;
  forbid({{"n above 1", params.n > 1}, {"acceptance typical", params.acceptance == Acceptance::Typical}},
         "cannot be combined with draft_token_ids");
}

void check_tree_and_window(const SamplingParams& params) {
  check_lists("medusa_choices", params.medusa_choices, kMaxTreeNodes - 1, kMaxDraftDepth);
  check_count("medusa_heads_top_k", params.medusa_heads_top_k.size(), kMaxDraftDepth);
  for (const int count : params.medusa_heads_top_k) check_not_negative("each of medusa_heads_top_k", count);
  if (params.attention_window != 0)
    check_range("attention_window", params.attention_window, AttentionWindow::kLeastRecent, kMaxSeqLen);
  check_not_negative("sink_tokens", params.sink_tokens);
}

}  // namespace

void refuse(const std::string& message) { throw RequestError(ErrorCode::InvalidArgument, message); }

void check_count(std::string_view field, size_t count, size_t limit) {
  if (count > limit) refuse(fmt::format("{} comes to {} entries; the limit is {}", field, count, limit));
}

void check_tokens(std::string_view field, std::span<const TokenId> tokens, int vocab_size) {
  for (const TokenId token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    refuse(fmt::format("{} has the token id {}; ids must be from 0 to {}", field, token, vocab_size - 1));
  }
}

void validate(const SamplingParams& params, int vocab_size) {
  check_distribution(params, vocab_size);
  check_penalties(params, vocab_size);
  check_output(params, vocab_size);
  check_beams(params);
  check_drafts(params, vocab_size);
  check_tree_and_window(params);
  if (params.cache_salt.size() > kMaxPhraseBytes) {
    refuse(fmt::format("cache_salt may have at most {} bytes; got {}", kMaxPhraseBytes,
                       params.cache_salt.size()));
  }
}

}  // namespace gorgon
