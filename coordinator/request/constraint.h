#pragma once

#include <optional>
#include <span>

#include "coordinator/request/engine_info.h"
#include "coordinator/text/calls/answer_parser.h"
#include "coordinator/text/grammar/rule.h"

namespace gorgon {

// What response_format, structured_outputs and tools ask of an answer.
struct Constraint {
  std::optional<grammar::Rule> rule;
  AnswerShape shape;
};

// Throws RequestError, naming the field at fault.
Constraint constraint_of(const SamplingParams& params, std::span<const TokenId> prompt, bool is_chat,
                         const EngineInfo& engine);

}  // namespace gorgon
