#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/load_flags.h"
#include "cli/flags/sampling_flags.h"
#include "comm/collectives/solo_collectives.h"
#include "core/io/report.h"
#include "launch/with_engine.h"
#include "tools/bench/exchange_timing.h"
#include "tools/bench/step_costs.h"
#include "tools/bench/step_timing.h"
#include "worker/capacity.h"
#include "worker/model/model.h"

namespace gorgon {
namespace {

class BenchCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("batch", workload_.batch, "Sequences that decode together").at_least(1);
    options.add("context", workload_.context, "Prompt tokens of each").at_least(1);
    options.add("steps", workload_.steps, "Steps to time").at_least(1);
    options.add("share-of", share_of_, "Time the first of this many ranks alone, without communication")
        .at_least(1);
    options.add("own-head-projections", flags_.worker.own_head_projections,
                "Give each random head its own output matrix");
    options.add("collectives", collectives_, "Time the all-reduces of this model's width instead");
    client_.declare(options);
    load_.declare(options);
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    invocation.world.together([&] { check_sampling(load_.sampling, !load_.data.empty()); });
    if (!client_.server.empty()) {
      invocation.world.together([&] { ask_server_for_tree_and_window(flags_, load_.sampling); });
      return bench_server(invocation, client_, load_);
    }
    if (load_.is_given()) throw InputError("a load needs --server");
    workload_.sampling = load_.sampling;
    if (share_of_ > 1 && invocation.world.size() > 1) throw InputError("--share-of runs on one rank");
    const bool chosen = flags_.drafters || !flags_.draft_model.empty() || flags_.worker.lookahead;
    if (flags_.worker.random_weights && !chosen) flags_.drafters = {DrafterKind::Medusa};
    flags_.engine.fixed_tree = true;
    if (collectives_) flags_.least_exchange_rows = kMostTimedRows;
    const Rank rank(invocation.world, flags_);
    Report report;
    report.add("device", rank.backend().device_name()).add("ranks", invocation.world.size());
    report.add("deterministic", rank.backend().deterministic()).add("exchange", rank.exchange());
    if (collectives_) {
      time_collectives(rank, report);
    } else {
      time_engine(rank, report);
    }
    invocation.print(invocation.json ? report.json() : report.text());
    return ExitCode::Done;
  }

 private:
  void time_engine(const Rank& rank, Report& report) const {
    const double bandwidth = read_bytes_per_second(rank.backend());
    SoloCollectives share(rank.backend(), share_of_);
    const auto worker = share_of_ > 1 ? std::make_unique<Worker>(rank.worker_options(), rank.backend(), share)
                                      : rank.start_worker();
    if (share_of_ > 1) worker->start();
    report.add("share_of", share_of_).add("batch", workload_.batch).add("context", workload_.context);
    report.add("read_tb_per_s", bandwidth / 1e12);
    report.add("floor_ms", 1e3 * static_cast<double>(worker->model().streamed_bytes()) / bandwidth);
    if (worker->limits().node_chances.size() > 1)
      report.add("draft_ms",
                 1e3 * time_drafting(*worker, workload_.batch, workload_.context, workload_.steps));

    with_engine(rank, *worker, [&](Engine& engine) {
      const double plain = time_steps(engine, workload_, false);
      report.add("plain_step_ms", 1e3 * plain).add("plain_tokens_per_s", workload_.batch / plain);
      if (const auto rows = static_cast<int>(engine.info().limits.node_chances.size()); rows > 1) {
        const double tree = time_steps(engine, workload_, true);
        report.add("tree_step_ms", 1e3 * tree).add("tree_rows", rows);
      }
      report.add("prefill_ms", 1e3 * time_prefill(engine, workload_.context));
      return ExitCode::Done;
    });
  }

  static void time_collectives(const Rank& rank, Report& report) {
    const DType dtype =
        choose_precision(rank.worker_options(), rank.config(), rank.backend().is_gpu()).activations;
    const int width = rank.config().hidden_size;
    std::vector<Report> sizes;
    for (const ExchangeTime& time : time_exchange(rank.backend(), rank.collectives(), width, dtype)) {
      Report& size = sizes.emplace_back();
      size.add("rows", time.rows).add("bytes", time.rows * padded_stride(width, dtype) * size_of(dtype));
      size.add("microseconds", 1e6 * time.sum_seconds);
      size.add("per_step_ms", 1e3 * time.sum_seconds * (2 * rank.config().layer_count + 1));
      size.add("with_norm_microseconds", 1e6 * time.sum_and_norm_seconds);
    }
    report.add("all_reduce", sizes);
  }

  EngineFlags flags_;
  StepWorkload workload_;
  ClientFlags client_;
  LoadFlags load_;
  int share_of_ = 1;
  bool collectives_ = false;
};

}  // namespace

std::unique_ptr<Command> make_bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace gorgon
