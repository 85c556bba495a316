#pragma once

#include "core/sampling_params.h"
#include "tests/harness/dice.h"

namespace gorgon {

// Sets a random few of the options that shape the distribution of the next token.
void draw_sampling_options(SamplingParams& params, Dice& dice, int vocab_size);

// Text that the byte tokenizer turns into `length` tokens of the vocabulary.
std::string draw_phrase(Dice& dice, int length, int vocab_size);

}  // namespace gorgon
