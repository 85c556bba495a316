#include <limits>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "comm/stop_signal.h"
#include "comm/watchdog.h"
#include "core/io/log.h"
#include "core/io/report.h"
#include "launch/with_engine.h"
#include "tools/batch/batch_job.h"

namespace gorgon {
namespace {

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
    options.add("input", input_path_, "Requests, in OpenAI's batch format").value_name("FILE").required();
    options.add("output", output_path_, "Results; an existing file is resumed").value_name("FILE").required();
    options
        .add_parsed("shard", "Do only every Nth request, from request I; I counts from 0",
                    [this](const std::string& text) { shard_ = parse_shard(text); })
        .value_name("I/N");
    declare_engine(options, flags_);
    flags_.engine.max_open_requests = std::numeric_limits<int>::max();  // The job paces itself.
  }

  ExitCode run(const Invocation& invocation) override {
    catch_stop_signals();
    World& world = invocation.world;
    world.watchdog().set_timeout(flags_.step_timeout);
    std::optional<BatchInput> input;
    std::optional<BatchOutput> output;
    BatchCounts before;
    world.together([&] {
      if (!world.is_leader()) return;
      input.emplace(input_path_);
      before = output.emplace(output_path_, *input, shard_).counts();
    });
    world.broadcast(&before, sizeof before);
    if (before.done() > 0)
      log::info(fmt::format("{} of {} requests were done before", before.done(), before.total));

    BatchUsage usage;
    if (before.remaining() > 0) {
      with_engine(world, flags_, [&](Engine& engine) {
        usage = run_batch(engine, *input, *output, [] { return stop_signal() != 0; });
        return ExitCode::Done;
      });
    }
    if (!world.is_leader()) return ExitCode::Done;
    invocation.print(summary(output->counts(), before.done(), usage, invocation.json));
    if (output->counts().remaining() == 0) return ExitCode::Done;
    log::info("stopped by a signal; the same command resumes the batch");
    return ExitCode::StoppedEarly;
  }

 private:
  std::filesystem::path input_path_;
  std::filesystem::path output_path_;
  BatchShard shard_;
  EngineFlags flags_;
};

}  // namespace

std::unique_ptr<Command> make_batch_command() { return std::make_unique<BatchCommand>(); }

}  // namespace gorgon
