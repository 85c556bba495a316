#include <limits>

#include "cli/command.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/engine_flags.h"
#include "comm/stop_signal.h"
#include "comm/watchdog.h"
#include "core/io/log.h"
#include "core/io/report.h"
#include "launch/with_engine.h"
#include "tools/batch/batch_job.h"

namespace gorgon {
namespace {

constexpr const char* kStopped = "stopped by a signal; the same command resumes the batch";

BatchShard parse_shard(const std::string& text) {
  const size_t slash = text.find('/');
  if (slash == std::string::npos) throw InputError("'" + text + "' is not I/N, such as 0/4");
  BatchShard shard;
  parse_value(text.substr(0, slash), shard.index);
  parse_value(text.substr(slash + 1), shard.count);
  if (shard.index < 0 || shard.index >= shard.count)
    throw InputError("I runs from 0 to N - 1, so '" + text + "' is no shard");
  return shard;
}

std::string summary(const BatchCounts& counts, size_t resumed, const BatchUsage& usage, bool json) {
  if (json) {
    Report report;
    report.add("total", counts.total).add("succeeded", counts.succeeded).add("failed", counts.failed);
    report.add("remaining", counts.remaining()).add("resumed", resumed);
    report.add("prompt_tokens", usage.prompt_tokens).add("completion_tokens", usage.completion_tokens);
    return report.add("seconds", usage.seconds).spaced_json();
  }
  return fmt::format(
      "{} requests: {} succeeded, {} failed, {} remaining. This run did {}, with {} tokens in {:.1f} s.\n",
      counts.total, counts.succeeded, counts.failed, counts.remaining(), counts.done() - resumed,
      usage.completion_tokens, usage.seconds);
}

class BatchCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("input", input_path_, "Requests, in OpenAI's batch format: JSON Lines or an array")
        .value_name("FILE")
        .required();
    options.add("output", output_path_, "Results; an existing file is resumed").value_name("FILE").required();
    options
        .add_parsed("shard", "Do only every Nth request, from request I; I counts from 0",
                    [this](const std::string& text) { shard_ = parse_shard(text); })
        .value_name("I/N");
    options.add("retry-failed", retry_failed_,
                "Redo the lines whose record is an error, or which have changed");
    options.add("max-failures", max_failures_, "Stop, with exit code 1, past this many failed lines")
        .at_least(0);
    options
        .add("concurrency", concurrency_,
             "The most requests open at once (default: enough to fill the engine)")
        .at_least(1);
    client_.declare(options);
    options.watch(flags_, engine_flag_, [&] { declare_engine(options, flags_); });
    flags_.engine.max_open_requests = std::numeric_limits<int>::max();  // The job paces itself.
  }

  bool winds_down() const override { return true; }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    std::optional<BatchInput> input;
    std::optional<BatchOutput> output;
    BatchCounts before;
    world.watchdog().leave_on_signal(static_cast<int>(ExitCode::StoppedEarly), [] { log::info(kStopped); });
    world.together([&] {
      client_.refuse_unused(engine_flag_);
      if (!world.is_leader()) return;
      input.emplace(input_path_);
      before = output.emplace(output_path_, *input, shard_, RetryFailed{retry_failed_}).counts();
      if (before.remaining() > 0 && client_.server.empty()) warn_of_other_models(*output, flags_.model);
    });
    world.broadcast(&before, sizeof before);
    if (before.done() > 0)
      log::info(fmt::format("{} of {} requests were done before", before.done(), before.total));

    BatchUsage usage;
    if (before.remaining() > 0 && !has_failed_too_often(before)) {
      world.watchdog().leave_on_signal(static_cast<int>(ExitCode::StoppedEarly), [=] {
        invocation.print(summary(before, before.done(), {}, invocation.json));
        log::info(kStopped);
      });
      usage = client_.server.empty() ? run_here(world, input, output) : run_on_server(world, input, output);
    }
    world.watchdog().stay_on_signal();
    if (!world.is_leader()) return ExitCode::Done;
    invocation.print(summary(output->counts(), before.done(), usage, invocation.json));
    return conclude(output->counts(), usage);
  }

 private:
  // Only rank 0 has the files.
  BatchUsage run_here(World& world, std::optional<BatchInput>& input,
                      std::optional<BatchOutput>& output) const {
    BatchUsage usage;
    with_engine(world, flags_, [&](Engine& engine) {
      const EngineInfo& info = engine.info();
      usage = answer({engine, info.options.model_name, info.tokenizer, info.limits.slot_count, concurrency_},
                     *input, *output);
      return ExitCode::Done;
    });
    return usage;
  }

  BatchUsage run_on_server(World& world, std::optional<BatchInput>& input,
                           std::optional<BatchOutput>& output) const {
    BatchUsage usage;
    world.together([&] {
      if (!world.is_leader()) return;
      rpc::Client server(client_.resolve(), rpc::WhenFull::Wait);
      const rpc::ServerInfo info = server.info();
      const std::optional<Tokenizer> decoder =
          info.has_tokenizer ? std::optional(server.decoder()) : std::nullopt;
      warn_of_other_models(*output, info.model);
      world.watchdog().stay_on_signal();
      usage = answer({server, info.model, decoder ? &*decoder : nullptr, info.max_batch_size, concurrency_},
                     *input, *output);
    });
    return usage;
  }

  BatchUsage answer(const BatchTarget& target, BatchInput& input, BatchOutput& output) const {
    return run_batch(target, input, output,
                     [&] { return stop_signal() != 0 || has_failed_too_often(output.counts()); });
  }

  bool has_failed_too_often(const BatchCounts& counts) const {
    return max_failures_ && counts.failed > *max_failures_;
  }

  void warn_of_other_models(const BatchOutput& output, const std::string& present) const {
    for (const std::string& model : output.earlier_models()) {
      if (model == present) continue;
      log::warn(
          fmt::format("{} will mix the answers of two models, unless these are one", output_path_.string()),
          {{"earlier", model}, {"now", present}});
    }
  }

  ExitCode conclude(const BatchCounts& counts, const BatchUsage& usage) const {
    if (has_failed_too_often(counts)) {
      log::error(
          fmt::format("{} lines have failed, more than --max-failures {}; mend them, and run again with "
                      "--retry-failed",
                      counts.failed, *max_failures_));
      return ExitCode::Failed;
    }
    if (counts.failed > 0)
      log::warn(fmt::format("{} lines have failed; --retry-failed does them again", counts.failed));
    if (counts.remaining() == 0) return ExitCode::Done;
    if (stop_signal() == 0) {
      log::error(usage.outage.empty()
                     ? fmt::format("the engine failed on {} lines, which got no record", usage.engine_faults)
                     : usage.outage + "; the same command resumes the batch");
      return ExitCode::Failed;
    }
    log::info(kStopped);
    return ExitCode::StoppedEarly;
  }

  std::filesystem::path input_path_;
  std::filesystem::path output_path_;
  BatchShard shard_;
  bool retry_failed_ = false;
  std::optional<uint64_t> max_failures_;
  int concurrency_ = 0;
  ClientFlags client_;
  EngineFlags flags_;
  std::string engine_flag_;  // The first that changed them.
};

}  // namespace

std::unique_ptr<Command> make_batch_command() { return std::make_unique<BatchCommand>(); }

}  // namespace gorgon
