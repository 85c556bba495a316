#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "tools/check/cluster_check.h"

namespace gorgon {
namespace {

class CheckCommand : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("hidden-size", width_, "The width of the rows to sum, as in your model's config")
        .at_least(16)
        .at_most(16384);
    declare_devices(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    invocation.world.together([&] {
      if (width_ % 16 != 0) throw InputError("--hidden-size must be a multiple of 16");
    });
    CheckResult result = check_cluster(invocation.world, flags_, width_);
    invocation.print(invocation.json ? as_json(result) : as_text(result));
    if (result.fatal) std::rethrow_exception(result.fatal);
    return result.ok ? ExitCode::Done : ExitCode::Failed;
  }

 private:
  static std::string as_json(CheckResult& result) {
    std::vector<Report> problems;
    for (const Problem& problem : result.problems)
      problems.emplace_back().add("problem", problem.what).add("advice", problem.advice);
    return result.report.add("problems", problems).add("ok", result.ok).json();
  }

  static std::string as_text(const CheckResult& result) {
    std::string text = result.report.text(SIZE_MAX);
    for (const Problem& problem : result.problems)
      text += fmt::format("\nProblem: {}\nAdvice: {}\n", problem.what, problem.advice);
    return text + (result.ok ? "\nThese ranks can run a model.\n" : "\nThe check failed.\n");
  }

  EngineFlags flags_;
  int width_ = 8192;
};

}  // namespace

std::unique_ptr<Command> make_check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace gorgon
