#include "worker/memory_fit.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/errors.h"
#include "worker/capacity.h"
#include "worker/drafters/medusa/medusa_drafter.h"

namespace gorgon {
namespace {

MedusaShape shape_of_heads(const WorkerOptions& options, const ModelConfig& config) {
  if (std::ranges::count(options.drafters, DrafterKind::Medusa) == 0) return {};
  if (!options.heads.empty()) {
    const MedusaShape shape = read_medusa_shape(options.heads, options.medusa_heads, config);
    if (shape.heads > 0) return shape;
  }
  return random_medusa_shape(options, config);
}

// Asks the worker's own rule.
bool pages_suffice(size_t pages, const WorkerOptions& options, const ModelConfig& config, bool gpu) {
  StepLimits limits = choose_limits(options, config, gpu);
  if (options.max_seq_len == 0) limits.max_seq_len = 2;  // A default length shrinks to fit.
  fit_pages(limits, options, SIZE_MAX, gpu);             // Flags that no memory can satisfy are an error.
  try {
    fit_pages(limits, options, pages, gpu);
  } catch (const InputError&) {
    return false;
  }
  return true;
}

MemoryFit fit_as_given(const WorkerOptions& options, const Hardware& hardware) {
  const ModelConfig config = read_model_config(options.model);
  MemoryFit fit;
  fit.copies_lm_head = options.copies_lm_head;
  fit.heads = shape_of_heads(options, config);
  WorkerOptions planned = options;
  planned.random_heads = fit.heads;
  fit.plan = plan_memory(planned, hardware.ranks, hardware.gpu);
  const size_t taken = (fit.plan.weight_bytes + fit.plan.workspace_bytes) * options.ranks_on_device;
  const size_t left = hardware.free_bytes - std::min(hardware.free_bytes, taken);
  const size_t pages = affordable_pages(options, left, fit.plan.kv_page_bytes, hardware.gpu);
  fit.kv_tokens = std::max<int64_t>(token_capacity(pages), 0);
  fit.fits = pages_suffice(pages, options, config, hardware.gpu);
  return fit;
}

// Empty if no count will do.
std::string fewest_ranks(const WorkerOptions& options, const ModelConfig& config, Hardware hardware) {
  const Precision precision = choose_precision(options, config, hardware.gpu);
  for (hardware.ranks = 1; hardware.ranks <= most_ranks(config); ++hardware.ranks) {
    // A whole plan takes much longer than this.
    if (weight_bytes(config, shard_of(config, 0, hardware.ranks), precision) > hardware.free_bytes) continue;
    const MemoryFit fit = fit_memory(options, hardware);
    if (fit.fits)
      return fmt::format("on {} rank{} ({} tokens of KV cache)", hardware.ranks,
                         hardware.ranks == 1 ? "" : "s", fit.kv_tokens);
  }
  return {};
}

}  // namespace

MemoryFit fit_memory(WorkerOptions options, const Hardware& hardware) {
  const MemoryFit fit = fit_as_given(options, hardware);
  if (fit.heads.heads == 0) return fit;
  // The copy saves about 2% of a tree step, which is not worth a twentieth of the cache.
  options.copies_lm_head = false;
  const MemoryFit lean = fit_as_given(options, hardware);
  return fit.fits == lean.fits && 20 * fit.kv_tokens >= 19 * lean.kv_tokens ? fit : lean;
}

std::string ways_to_fit(const WorkerOptions& options, const Hardware& hardware) {
  const ModelConfig config = read_model_config(options.model);
  WorkerOptions tried = options;
  tried.ranks_on_device = 1;
  std::vector<std::string> ways;
  if (const std::string way = fewest_ranks(tried, config, hardware); !way.empty()) ways.push_back(way);
  const auto try_quantized = [&](Quantize quantize, const char* name) {
    tried.quantize = quantize;
    if (const std::string way = fewest_ranks(tried, config, hardware); !way.empty())
      ways.push_back(fmt::format("with --quantize {} {}", name, way));
  };
  if (options.quantize != Quantize::Int4 && config.int4_layout == Int4Layout::None) {
    if (options.quantize == Quantize::None && !options.widen_fp8 && !config.fp8_weights)
      try_quantized(Quantize::Fp8, "fp8");
    try_quantized(Quantize::Int4, "int4");
  }
  if (ways.empty()) return "No rank count or precision makes it fit in that memory.";
  return fmt::format("With that much memory for each rank, it fits {}.", fmt::join(ways, ", or "));
}

WorkerOptions require_fit(WorkerOptions options, int ranks, const Backend& backend) {
  const Hardware hardware{ranks, backend.is_gpu(), backend.free_bytes()};
  const MemoryFit fit = fit_memory(options, hardware);
  options.copies_lm_head = fit.copies_lm_head;
  if (fit.fits) return options;
  const char* flag = options.kv_cache_tokens > 0 ? "--kv-cache-tokens" : "--max-seq-len";
  throw InputError(fmt::format(
      "the model does not fit: a rank takes {} for weights and {} for workspace, and {} has {} free{}, which "
      "leaves {}. {}",
      gibibytes(fit.plan.weight_bytes), gibibytes(fit.plan.workspace_bytes), backend.device_name(),
      gibibytes(hardware.free_bytes),
      options.ranks_on_device > 1 ? fmt::format(" for {} ranks", options.ranks_on_device) : "",
      fit.kv_tokens > 0 ? fmt::format("{} tokens of KV cache, too few for {}", fit.kv_tokens, flag)
                        : "no room for a KV cache",
      ways_to_fit(options, hardware)));
}

std::string gibibytes(size_t bytes) {
  return fmt::format("{:.2f} GiB", static_cast<double>(bytes) / (1 << 30));
}

}  // namespace gorgon
