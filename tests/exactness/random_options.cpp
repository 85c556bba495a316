#include "tests/exactness/random_options.h"

#include <algorithm>
#include <set>

namespace gorgon {
namespace {

constexpr int kAsciiTokens = 128;

void draw_filters(SamplingParams& params, Dice& dice, int vocab_size) {
  params.temperature = dice.one_in(4) ? 0 : dice.real(0.2F, 1.5F);
  if (dice.one_in(3)) params.top_k = dice.between(1, 12);
  if (dice.one_in(3)) params.top_p = dice.real(0.3F, 1);
  if (dice.one_in(4)) params.min_p = dice.real(0, 0.5F);
  if (dice.one_in(4)) {
    params.top_p_decay = dice.real(0.7F, 0.999F);
    params.top_p_min = dice.real(0.05F, 0.3F);
    params.top_p_reset_id = dice.between(kNoToken, vocab_size - 1);
  }
}

void draw_rules(SamplingParams& params, Dice& dice, int vocab_size) {
  if (dice.one_in(3)) params.repetition_penalty = dice.real(0.5F, 2);
  if (dice.one_in(4)) params.presence_penalty = dice.real(-2, 2);
  if (dice.one_in(4)) params.frequency_penalty = dice.real(-0.3F, 1);
  params.penalize_prompt = dice.one_in(2);
  if (dice.one_in(4)) params.no_repeat_ngram_size = dice.between(1, 4);
  if (dice.one_in(3)) {
    const std::vector<TokenId> tokens = dice.tokens(4, vocab_size);
    for (const TokenId token : std::set(tokens.begin(), tokens.end()))
      params.logit_bias.push_back({token, dice.real(-5, 5)});
  }
  for (int words = vocab_size > ' ' && dice.one_in(3) ? 60 : 0; words > 0; --words) {
    params.bad_words.push_back(draw_phrase(dice, dice.one_in(20) ? 1 : dice.between(2, 3), vocab_size));
  }
  if (dice.one_in(4)) params.stop_token_ids = dice.tokens(dice.between(1, 3), vocab_size);
  if (dice.one_in(3)) params.min_tokens = dice.between(0, params.max_tokens.value_or(1));
}

}  // namespace

void draw_sampling_options(SamplingParams& params, Dice& dice, int vocab_size) {
  params.seed = static_cast<uint64_t>(dice.between(0, 1 << 30)) << dice.between(0, 32);
  if (params.num_beams == 1) draw_filters(params, dice, vocab_size);
  draw_rules(params, dice, vocab_size);
}

std::string draw_phrase(Dice& dice, int length, int vocab_size) {
  const std::vector<TokenId> tokens = dice.tokens(length, std::min(vocab_size, kAsciiTokens));
  return {tokens.begin(), tokens.end()};
}

}  // namespace gorgon
