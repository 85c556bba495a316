#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <utility>

#include "cli/command.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/sampling_flags.h"
#include "coordinator/request/prepared_request.h"
#include "coordinator/text/templates/chat_template.h"
#include "core/io/log.h"
#include "core/io/replace_file.h"
#include "launch/with_engine.h"
#include "tools/eval/perplexity.h"
#include "tools/eval/quality.h"
#include "tools/eval/speculation.h"

namespace gorgon {
namespace {

constexpr int kMaxConcurrency = 1024;  // Each sample in flight has a thread.

// What all evaluations share: the data, the engine, and printing the verdict.
class EvalCommand : public Command {
 public:
  void declare(OptionTable& options) final {
    options.group("Evaluation");
    options.add("data", data_.file, "JSON Lines or a JSON array, gzipped or not")
        .value_name("FILE")
        .required();
    options.add("prompt-key", data_.prompt_key, "The key that holds the prompt").value_name("NAME");
    options.add("num-samples", data_.num_samples, "Use only the first N samples").at_least(1);
    options.add("category", data_.category, "Use only the rows of this category");
    options.add("concurrency", run_.concurrency, "How many samples run at once")
        .at_least(1)
        .at_most(kMaxConcurrency);
    options.add("chat", run_.chat,
                run_.chat ? "Apply the chat template" : "Apply the chat template (default: if there is one)");
    declare_max_input_length(options, flags_);
    declare_own(options);
    client_.declare(options);
    declare_engine(options, flags_, engine_flag_);
  }

  ExitCode run(const Invocation& invocation) final {
    // Before the weights load, so that a mistake shows at once.
    invocation.world.together([&] {
      client_.refuse_unused(engine_flag_);
      adjust_flags(invocation);
      check_sampling(run_.sampling, /*is_chat=*/false);
      if (!invocation.world.is_leader()) return;
      samples_ = eval::read_samples(data_, task_);
      prepare();
    });
    run_.max_input_length = flags_.max_input_length;
    return client_.server.empty() ? run_here(invocation) : run_on_server(invocation);
  }

 protected:
  EvalCommand(eval::Task task, int concurrency) : task_(task) {
    run_.concurrency = concurrency;
    run_.sampling.temperature = 0;
    run_.sampling.max_tokens = 128;
  }

  virtual void declare_own(OptionTable& options) = 0;
  virtual void adjust_flags(const Invocation& /*invocation*/) {}  // On every rank.
  virtual void prepare() {}                                       // On rank 0, with the samples read.
  virtual void inspect(const rpc::ServerInfo& /*server*/) const {}
  virtual eval::Verdict measure(eval::Runner& runner) = 0;

  void declare_generation(OptionTable& options) {
    options.add("osl", run_.sampling.max_tokens, "Another name for --max-tokens").at_least(1);
    declare_sampling(options, run_.sampling);
  }

  ClientFlags client_;
  EngineFlags flags_;
  eval::RunOptions run_;
  eval::DataOptions data_;
  std::vector<eval::Sample> samples_;

 private:
  ExitCode run_here(const Invocation& invocation) {
    const Rank rank(invocation.world, flags_);
    invocation.world.together(
        [&] { check_sampling(run_.sampling, /*is_chat=*/false, rank.config().vocab_size); });
    return with_engine(rank, [&](Engine& engine) {
      const EngineInfo& info = engine.info();
      if (info.tokenizer == nullptr) throw InputError("eval needs a tokenizer; name one with --tokenizer");
      const auto tokenize = [&](const Request& request) { return prompt_tokens(request, info); };
      return evaluate({engine, tokenize, *info.tokenizer, !info.chat_template->empty(), info.context_length},
                      invocation);
    });
  }

  ExitCode run_on_server(const Invocation& invocation) {
    ExitCode exit_code = ExitCode::Done;
    invocation.world.together([&] {
      if (!invocation.world.is_leader()) return;
      ask_server_for_tree_and_window(flags_, run_.sampling);
      rpc::Client server(client_.resolve(), rpc::WhenFull::Wait);
      const rpc::ServerInfo info = server.info();
      if (!info.has_tokenizer)
        throw InputError("eval needs a tokenizer; give the server one with --tokenizer");
      inspect(info);
      const auto tokenize = [&](const Request& request) { return server.tokenize(request); };
      exit_code = evaluate({server, tokenize, server.decoder(), info.has_chat_template, info.context_length},
                           invocation);
    });
    return exit_code;
  }

  ExitCode evaluate(eval::Subject subject, const Invocation& invocation) {
    eval::Runner runner(std::move(subject), run_, samples_);
    const eval::Verdict verdict = measure(runner);
    invocation.print(invocation.json ? verdict.report.json() : verdict.report.text());
    for (const std::string& miss : verdict.misses) log::error(miss);
    return verdict.misses.empty() ? ExitCode::Done : ExitCode::Failed;
  }

  eval::Task task_;
  std::string engine_flag_;  // The first that changed them.
};

class AcceptanceCommand final : public EvalCommand {
 public:
  // A tree that shrank with the load would measure the machine rather than the heads.
  AcceptanceCommand() : EvalCommand(eval::Task::Chat, 32) { flags_.engine.fixed_tree = true; }

 private:
  void declare_own(OptionTable& options) override {
    options.add("per-category", options_.per_category, "Also print each category's figure");
    options.add("all-turns", options_.all_turns, "Hold the whole conversation, not just its first turn");
    options.add("steps", options_.chain_depth, "Draft a chain of N tokens, and measure ModelOpt's AR too")
        .at_least(1)
        .at_most(kMaxDraftDepth);
    options.add("ar-lower-bound", options_.ar_lower_bound,
                "Exit 1 below this: ModelOpt's AR with --steps, else tokens per step");
    declare_generation(options);
  }

  void adjust_flags(const Invocation& invocation) override {
    if (invocation.json) options_.per_category = true;
    if (run_.sampling.n > 1 || run_.sampling.num_beams > 1) {
      throw InputError("tokens per step is measured on single answers; drop --n and --num-beams");
    }
    if (!options_.chain_depth) return;
    if (!client_.server.empty()) throw InputError("--steps sets the tree, so it does not go with --server");
    if (!flags_.worker.medusa_choices.empty() || flags_.worker.max_draft_len != 0) {
      throw InputError("--steps sets the tree, so it does not go with --medusa-choices or --max-draft-len");
    }
    flags_.worker.medusa_choices =
        fmt::format("[[{}]]", fmt::join(std::vector(*options_.chain_depth, 0), ","));
    flags_.worker.max_draft_len = *options_.chain_depth;
  }

  void inspect(const rpc::ServerInfo& server) const override {
    if (!server.adapts_tree) return;
    log::warn(
        "the server's tree shrinks with its load; to measure the drafter alone, serve with --fixed-tree");
  }

  eval::Verdict measure(eval::Runner& runner) override { return measure_acceptance(runner, options_); }

  eval::AcceptanceOptions options_;
};

class IdentityCommand final : public EvalCommand {
 public:
  IdentityCommand() : EvalCommand(eval::Task::Chat, 1) {}

 private:
  void declare_own(OptionTable& options) override {
    options.add("require-identical", require_identical_, "Exit 1 if any output differs");
    declare_generation(options);
  }

  eval::Verdict measure(eval::Runner& runner) override {
    return measure_identity(runner, require_identical_);
  }

  bool require_identical_ = false;
};

// A limit that is checked if it is given, or else, with --check-accuracy, at TensorRT-LLM's value.
class ThresholdCommand : public EvalCommand {
 protected:
  using EvalCommand::EvalCommand;

  void declare_thresholds(OptionTable& options) {
    options.add("check-accuracy", check_accuracy_, "Exit 1 if a threshold is missed; each defaults to 15");
    options.add("perplexity-threshold", perplexity_threshold_, "Perplexity must be below this");
  }

  std::optional<double> threshold(std::optional<double> given) const {
    return given || !check_accuracy_ ? given : 15.0;
  }

  std::optional<double> perplexity_threshold() const { return threshold(perplexity_threshold_); }

 private:
  bool check_accuracy_ = false;
  std::optional<double> perplexity_threshold_;
};

class PerplexityCommand final : public ThresholdCommand {
 public:
  PerplexityCommand() : ThresholdCommand(eval::Task::Text, 8) {
    run_.chat = false;
    flags_.drafters.emplace();  // Nothing is generated, so heads would only take memory.
  }

 private:
  void declare_own(OptionTable& options) override { declare_thresholds(options); }
  eval::Verdict measure(eval::Runner& runner) override {
    return measure_perplexity(runner, perplexity_threshold());
  }
};

class QualityCommand final : public ThresholdCommand {
 public:
  explicit QualityCommand(eval::Task task) : ThresholdCommand(task, 8) {
    if (task == eval::Task::Code) run_.chat = false;
  }

 private:
  void declare_own(OptionTable& options) override {
    declare_thresholds(options);
    options.add("reference-key", data_.reference_key, "The key that holds the reference").value_name("NAME");
    options.add("rouge1-threshold", rouge1_threshold_, "ROUGE-1, from 0 to 100, must be above this");
    options.add("output-dir", output_dir_, "Save outputs.jsonl and report.json here").value_name("DIR");
    options.add("compare", compare_, "Another engine's outputs, to score beside ours").value_name("FILE");
    declare_generation(options);
  }

  void prepare() override {
    if (run_.sampling.n == 1) run_.sampling.n = run_.sampling.num_beams;  // Each beam is scored.
    options_.rouge1_threshold = threshold(rouge1_threshold_);
    options_.perplexity_threshold = perplexity_threshold();
    if (!compare_.empty()) options_.others = eval::read_other_answers(compare_, samples_);
    if (output_dir_.empty()) return;
    std::error_code error;
    for (const std::filesystem::path& input : {data_.file, compare_}) {
      if (equivalent(input, output_dir_ / "outputs.jsonl", error)) {
        throw InputError(fmt::format(
            "--output-dir would overwrite {}, which this run reads; choose another folder", input.string()));
      }
    }
    create_directories(output_dir_, error);
    if (error || !std::ofstream(output_dir_ / "outputs.jsonl", std::ios::app)) {
      throw InputError(fmt::format("--output-dir {}: {}", output_dir_.string(),
                                   error ? error.message() : std::generic_category().message(errno)));
    }
  }

  eval::Verdict measure(eval::Runner& runner) override {
    auto [verdict, outputs] = measure_quality(runner, options_);
    if (!output_dir_.empty()) {
      save(output_dir_ / "outputs.jsonl", outputs, verdict);
      save(output_dir_ / "report.json", verdict.report.json(), verdict);
    }
    return std::move(verdict);
  }

  // A full disk must not cost the user the figures too.
  static void save(const std::filesystem::path& file, const std::string& contents, eval::Verdict& verdict) {
    try {
      write_text_file(file, contents);
    } catch (const std::system_error& error) {
      verdict.misses.emplace_back(error.what());
    }
  }

  std::optional<double> rouge1_threshold_;
  std::filesystem::path output_dir_;
  std::filesystem::path compare_;
  eval::QualityOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_eval_acceptance_command() { return std::make_unique<AcceptanceCommand>(); }
std::unique_ptr<Command> make_eval_identity_command() { return std::make_unique<IdentityCommand>(); }
std::unique_ptr<Command> make_eval_perplexity_command() { return std::make_unique<PerplexityCommand>(); }
std::unique_ptr<Command> make_eval_summarize_command() {
  return std::make_unique<QualityCommand>(eval::Task::Summarize);
}
std::unique_ptr<Command> make_eval_code_command() {
  return std::make_unique<QualityCommand>(eval::Task::Code);
}

}  // namespace gorgon
