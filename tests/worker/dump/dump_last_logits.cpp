#include <algorithm>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "launch/rank.h"
#include "tests/worker/dump/whole_rows.h"

// Runs the same tokens in steps of several sizes, and writes the logits of the last few for each size.
namespace gorgon {
namespace {

class DumpLastLogits : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("tokens", tokens_, "Token ids").required();
    options.add("step-rows", step_rows_, "The sizes, each of which names a tensor").required();
    options.add("last", last_, "How many rows of logits to write").at_least(1);
    options.add("output", output_, "The safetensors file to write").required();
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    const Rank rank(invocation.world, flags_);
    const auto worker = rank.start_worker();
    const auto count = static_cast<int>(tokens_.size());
    std::vector<HostTensor> tensors;
    for (const int size : step_rows_) {
      HostTensor& logits = tensors.emplace_back(
          HostTensor{std::to_string(size), {last_, rank.config().vocab_size}, {}, DType::F32});
      // Counted from the end, so that the last step is a full one. Steps of one row start late, to save time.
      const int start = size == 1 ? std::max(count - 2 * kMaxTreeNodes, 0) : count % size;
      for (Range rows{0, start > 0 ? start : size}; rows.begin < count; rows = {rows.end, rows.end + size}) {
        const int sampled = std::clamp(rows.end - (count - last_), 0, rows.size());
        const int computed = std::min(rows.size(), worker->limits().max_sampled_rows);
        worker->submit(plan_for(rows, computed));
        worker->collect();
        if (sampled > 0)
          append_whole_rows(rank, worker->logits(computed).slice({computed - sampled, computed}), logits);
      }
    }
    if (invocation.world.is_leader()) write_safetensors(output_, tensors);
    return ExitCode::Done;
  }

 private:
  StepPlan plan_for(Range rows, int sampled_rows) const {
    StepPlan plan;
    Admission& admission = plan.admissions.emplace_back();
    admission.tokens.assign(tokens_.begin(), tokens_.begin() + rows.end);
    admission.cached = rows.begin;
    for (int page = 0; page < ceil_div(rows.end, kPageTokens); ++page)
      plan.page_edits.push_back({SlotId{0}, page, PageId{page}});
    plan.segments.push_back(
        {SlotId{0}, rows.size() == 1 ? SegmentKind::Tree : SegmentKind::Chain, rows.size(), sampled_rows});
    return plan;
  }

  EngineFlags flags_;
  std::vector<TokenId> tokens_;
  std::vector<int> step_rows_;
  int last_ = 1;
  std::filesystem::path output_;
};

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) {
  gorgon::DumpLastLogits command;
  return gorgon::run_program(command, argc, argv);
}
