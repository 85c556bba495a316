#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "core/io/report.h"
#include "launch/hub/hub.h"
#include "launch/worker_defaults.h"
#include "worker/capacity.h"
#include "worker/drafters/drafter_table.h"
#include "worker/memory_fit.h"

namespace gorgon {
namespace {

// An allowance for what a card has lost before loading starts: the CUDA context, cuBLAS and NCCL.
constexpr size_t kGpuContextBytes = size_t{1} << 30;

// The part of the exchange's memory that grows with a step, beside the matrix that it sums.
size_t outbox_bytes(const WorkerOptions& options) {
  const ModelConfig config = read_model_config(options.model);
  return Arena::matrix_bytes(choose_limits(options, config, true).max_rows, config.hidden_size, DType::BF16);
}

// Null for Medusa heads, which are counted by their shape, and where there are no heads.
const DrafterEntry* other_heads(const WorkerOptions& options) {
  const DrafterEntry* drafter = leading_drafter(options.drafters);
  return drafter != nullptr && drafter->kind != DrafterKind::Medusa ? drafter : nullptr;
}

class PlanCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("ranks", ranks_, "How many ranks to plan for (default: as many as were started)").at_least(1);
    options.add("gpu-memory", gibibytes_, "The memory of each rank's device")
        .value_name("GIB")
        .at_least(0)
        .at_most(1 << 20);
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    if (ranks_ == 0) ranks_ = invocation.world.size();
    invocation.world.together([&] {
      if (invocation.world.is_leader()) invocation.print(report(invocation.json));
    });
    return ExitCode::Done;
  }

 private:
  // Downloads no weights. Heads that nothing describes count as the usual ones.
  WorkerOptions worker_options() const {
    if (flags_.model.empty())
      throw InputError("--model is required: a folder, a config.json, or a name like ORG/NAME");
    WorkerOptions options = flags_.worker;
    options.model = hub::resolve(flags_.model, hub::Files::Config);
    if (!flags_.heads.empty()) options.heads = hub::resolve(flags_.heads, hub::Files::Config);
    if (!flags_.draft_model.empty())
      options.draft_model = hub::resolve(flags_.draft_model, hub::Files::Config);
    options.drafters = choose_drafters(flags_, options);
    if (other_heads(options) != nullptr) return options;
    if (flags_.heads.empty()) options.heads = options.model;
    if (!flags_.heads.empty() &&
        read_medusa_shape(options.heads, 0, read_model_config(options.model)).heads == 0) {
      throw InputError(
          fmt::format("{}: neither tensors nor a config.json here describe Medusa heads", flags_.heads));
    }
    return options;
  }

  std::string report(bool as_json) const {
    const WorkerOptions options = worker_options();
    const bool gpu = flags_.device != Device::Cpu;
    const auto memory = static_cast<size_t>(std::ldexp(gibibytes_, 30));
    const size_t context = gpu ? kGpuContextBytes + (ranks_ > 1 ? outbox_bytes(options) : 0) : 0;
    const Hardware hardware{ranks_, gpu, memory - std::min(memory, context)};
    const MemoryFit fit = fit_memory(options, hardware);
    const size_t reserved = gpu ? context + kGpuHeadroomBytes : 0;
    const size_t token_bytes = fit.plan.kv_page_bytes / kPageTokens;
    const std::string advice = fit.fits ? "" : ways_to_fit(options, hardware);
    if (as_json) {
      Report report;
      report.add("fits", fit.fits).add("ranks", ranks_).add("memory_bytes", memory);
      report.add("weight_bytes", fit.plan.weight_bytes).add("workspace_bytes", fit.plan.workspace_bytes);
      report.add("reserved_bytes", reserved).add("kv_bytes_per_token", token_bytes);
      report.add("kv_cache_tokens", fit.kv_tokens).add("medusa_heads", fit.heads.heads);
      return report.add("advice", advice).spaced_json();
    }
    std::string text = fmt::format("The fullest of {} rank{} with {} each:\n", ranks_, ranks_ == 1 ? "" : "s",
                                   gibibytes(memory));
    const auto add_row = [&](std::string_view name, size_t bytes, std::string_view note) {
      text += fmt::format("  {:<10}{:>11}  {}\n", name, gibibytes(bytes), note);
    };
    const DrafterEntry* other = other_heads(options);
    add_row("weights", fit.plan.weight_bytes,
            other != nullptr ? fmt::format("with {}", other->title)
                             : fmt::format("with {} Medusa heads", fit.heads.heads));
    add_row("workspace", fit.plan.workspace_bytes, "activations, logits and sequence state");
    if (gpu) add_row("reserved", reserved, "CUDA, NCCL and recorded steps");
    add_row("KV cache", fit.kv_tokens * token_bytes,
            fmt::format("up to {} tokens, at {} bytes each", fit.kv_tokens, token_bytes));
    return text + (fit.fits ? "It fits.\n" : fmt::format("It does not fit. {}\n", advice));
  }

  EngineFlags flags_;
  int ranks_ = 0;
  double gibibytes_ = 80;
};

}  // namespace

std::unique_ptr<Command> make_plan_command() { return std::make_unique<PlanCommand>(); }

}  // namespace gorgon
