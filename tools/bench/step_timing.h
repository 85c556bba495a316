#pragma once

#include "coordinator/engine.h"
#include "kernels/backend.h"

// The measurements behind `bench`. All times are medians, in seconds.
namespace gorgon {

struct StepWorkload {
  int batch = 1;
  int context = 1024;
  int steps = 40;
  SamplingParams sampling;
};

// From one step's tokens leaving the engine to the next's.
double time_steps(Engine& engine, const StepWorkload& workload, bool speculate);

// From submitting a prompt that no cache knows to its first token.
double time_prefill(Engine& engine, int tokens);

double read_bytes_per_second(Backend& backend);

}  // namespace gorgon
