#include <algorithm>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "launch/rank.h"
#include "tests/worker/dump/whole_rows.h"
#include "worker/drafters/medusa/medusa_drafter.h"

// Writes the logits for given tokens to a safetensors file, so that tests can set them beside PyTorch's:
// `logits` [tokens, vocabulary] and, with Medusa, `head_logits` [tokens, heads, draft vocabulary].
namespace gorgon {
namespace {

class DumpLogits : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("tokens", tokens_, "Token ids").required();
    options.add("output", output_, "The file to write").required();
    options
        .add("prefill", prefill_,
             "Run this many tokens as one chain, and the rest as steps; head logits start at its last")
        .at_least(1);
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    const Rank rank(invocation.world, flags_);
    const auto worker = rank.start_worker();
    const bool medusa = std::ranges::count(rank.worker_options().drafters, DrafterKind::Medusa) > 0;
    HostTensor logits{"logits", {0, rank.config().vocab_size}, {}, DType::F32};
    HostTensor head_logits{"head_logits", {0, 0, 0}, {}, DType::F32};

    const auto count = static_cast<int>(tokens_.size());
    for (Range rows{0, std::min(prefill_, count)}; rows.begin < count; rows = {rows.end, rows.end + 1}) {
      worker->submit(plan_for(rows));
      worker->collect();
      append_whole_rows(rank, worker->logits(rows.size()), logits);
      logits.shape[0] += rows.size();
      if (!medusa) continue;
      const Matrix heads = dynamic_cast<const MedusaDrafter&>(worker->first_drafter()).logits();
      head_logits.shape = {head_logits.shape[0] + 1, heads.rows, append_whole_rows(rank, heads, head_logits)};
    }
    invocation.world.together([&] {
      if (invocation.world.is_leader())
        write_safetensors(output_, medusa ? std::vector{logits, head_logits} : std::vector{logits});
    });
    return ExitCode::Done;
  }

 private:
  StepPlan plan_for(Range rows) const {
    StepPlan plan;
    Admission& admission = plan.admissions.emplace_back();
    admission.tokens.assign(tokens_.begin(), tokens_.begin() + rows.end);
    admission.cached = rows.begin;
    for (int page = 0; page < ceil_div(rows.end, kPageTokens); ++page)
      plan.page_edits.push_back({SlotId{0}, page, PageId{page}});
    plan.segments.push_back(
        {SlotId{0}, rows.begin == 0 ? SegmentKind::Chain : SegmentKind::Tree, rows.size(), rows.size()});
    plan.draft_nodes = kMaxTreeNodes;
    return plan;
  }

  EngineFlags flags_;
  std::vector<TokenId> tokens_;
  std::filesystem::path output_;
  int prefill_ = 1;
};

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) {
  gorgon::DumpLogits command;
  return gorgon::run_program(command, argc, argv);
}
