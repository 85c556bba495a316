#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "coordinator/service.h"
#include "tools/batch/batch_input.h"
#include "tools/batch/batch_output.h"

namespace gorgon {

class Tokenizer;

// What answers a batch: the engine in this process, or a server.
struct BatchTarget {
  Service& service;
  std::string model_name;
  const Tokenizer* decoder = nullptr;  // Null if the model has no tokenizer.
  int slots = 0;                       // The most sequences that it runs at once.
  int concurrency = 0;                 // The most requests to keep open. 0: enough to fill the slots.
};

// Of one run.
struct BatchUsage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  double seconds = 0;
  size_t engine_faults = 0;  // Lines that were left without a record, since the fault was not theirs.
  std::string outage;        // Why the service took no more requests, if it did not.
};

// Answers the lines that the output still needs, until each has been tried, `should_stop` says so, or the
// service ends. Whatever has finished by then is on the disk; the rest is left for the next run.
BatchUsage run_batch(const BatchTarget& target, BatchInput& input, BatchOutput& output,
                     const std::function<bool()>& should_stop);

}  // namespace gorgon
