#pragma once

#include <cstdint>
#include <functional>

#include "coordinator/engine.h"
#include "tools/batch/batch_input.h"
#include "tools/batch/batch_output.h"

namespace gorgon {

// Of one run.
struct BatchUsage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  double seconds = 0;
  size_t engine_faults = 0;  // Lines that were left without a record, since the fault was not theirs.
};

// Answers the lines that the output still needs, until each has been tried, `should_stop` says so, or the
// engine fails. Whatever has finished by then is on the disk; the rest is left for the next run.
BatchUsage run_batch(Engine& engine, BatchInput& input, BatchOutput& output,
                     const std::function<bool()>& should_stop);

}  // namespace gorgon
