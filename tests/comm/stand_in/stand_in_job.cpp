// Broadcasts plans to runners that stand in for a device, and can fail or hang as a GPU can.

#include <chrono>
#include <numeric>
#include <thread>

#include "cli/command.h"
#include "comm/plan_broadcast.h"
#include "comm/watchdog.h"

namespace gorgon {
namespace {

enum class Fault { None, Error, Hang };

class StandInRunner : public StepRunner {
 public:
  explicit StandInRunner(Fault fault) : fault_(fault) { limits_.steps_in_flight = 2; }

  const StepLimits& limits() const override { return limits_; }

  void submit(const StepPlan& plan) override {
    if (++in_flight > limits_.steps_in_flight) throw std::logic_error("too many steps in flight");
    token_sum =
        std::accumulate(plan.admissions[0].tokens.begin(), plan.admissions[0].tokens.end(), token_sum);
  }

  StepResult collect() override {
    if (--in_flight < 0) throw std::logic_error("nothing to collect");
    if (fault_ == Fault::Error) throw std::runtime_error("the device fell off the bus");
    if (fault_ == Fault::Hang) std::this_thread::sleep_for(std::chrono::hours(1));
    return {};
  }

  int in_flight = 0;
  int64_t token_sum = 0;

 private:
  Fault fault_;
  StepLimits limits_;
};

class StandInJob : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add_choice("fault", fault_,
                       {{"none", Fault::None}, {"error", Fault::Error}, {"hang", Fault::Hang}}, "");
    options.add("faulty-rank", faulty_rank_, "");
    options.add("plan-tokens", plan_tokens_, "One plan for each, with tokens 0 to N - 1");
    options.add("idle-seconds", idle_seconds_, "After the plans");
    options.add("step-timeout", step_timeout_, "");
  }

  // Prints each rank's sum of tokens and uncollected steps.
  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    world.watchdog().set_timeout(step_timeout_);
    StandInRunner runner(world.rank() == faulty_rank_ ? fault_ : Fault::None);
    if (world.is_leader()) {
      lead(world, runner);
    } else {
      follow_plans(world, runner);
    }
    for (const auto& line : world.all_gather(fmt::format("{} {}\n", runner.token_sum, runner.in_flight))) {
      invocation.print(line);
    }
    return ExitCode::Done;
  }

 private:
  void lead(World& world, StandInRunner& runner) const {
    LeadingRunner leader(world, runner);
    for (const int count : plan_tokens_) {
      StepPlan plan;
      std::vector<TokenId>& tokens = plan.admissions.emplace_back().tokens;
      tokens.resize(count);
      std::iota(tokens.begin(), tokens.end(), 0);
      if (runner.in_flight == runner.limits().steps_in_flight) leader.collect();
      leader.submit(plan);
    }
    leader.collect();
    std::this_thread::sleep_for(std::chrono::seconds(idle_seconds_));
    leader.dismiss();
  }

  Fault fault_ = Fault::None;
  int faulty_rank_ = 0;
  std::vector<int> plan_tokens_;
  int idle_seconds_ = 0;
  double step_timeout_ = 0;
};

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) {
  gorgon::StandInJob job;
  return gorgon::run_program(job, argc, argv);
}
