#pragma once

#include "core/step.h"
#include "worker/model/weights.h"
#include "worker/worker_options.h"

// The defaults and checks behind the precision and capacity flags. All throw InputError.
namespace gorgon {

// Memory that a GPU keeps free for recorded steps, loaded kernels and NCCL.
inline constexpr size_t kGpuHeadroomBytes = size_t{1} << 30;

Precision choose_precision(const WorkerOptions& options, const ModelConfig& config, bool gpu);

// All but the page count and the drafter's part.
StepLimits choose_limits(const WorkerOptions& options, const ModelConfig& config, bool gpu);

// How many pages a rank can afford, given what its device has free once all weights are loaded.
size_t affordable_pages(const WorkerOptions& options, size_t free_bytes, size_t page_bytes, bool gpu);

// The most that --kv-cache-tokens can be with so many pages; not positive if they are too few.
int64_t token_capacity(size_t pages);

// Sets the page count, and shortens a default max_seq_len to what the pages can hold.
void fit_pages(StepLimits& limits, const WorkerOptions& options, size_t affordable, bool gpu);

}  // namespace gorgon
