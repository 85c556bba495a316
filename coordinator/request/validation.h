#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/sampling_params.h"

// Each of these throws RequestError with InvalidArgument. The message names the field and its limit.
namespace gorgon {

inline constexpr int kMaxChoices = 1024;
inline constexpr int kMaxBeams = 32;
inline constexpr int kMaxStopStrings = 64;
inline constexpr int kMaxStopTokens = 64;     // Of one sequence.
inline constexpr int kMaxPhraseBytes = 1024;  // Of a stop string or a bad word.

[[noreturn]] void refuse(const std::string& message);
void check_count(std::string_view field, size_t count, size_t limit);
void check_tokens(std::string_view field, std::span<const TokenId> tokens, int vocab_size);

// Checks all that can be checked without the prompt or a tokenizer.
void validate(const SamplingParams& params, int vocab_size);

}  // namespace gorgon
