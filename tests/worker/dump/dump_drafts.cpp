#include <algorithm>
#include <utility>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "launch/rank.h"
#include "tests/worker/dump/whole_rows.h"
#include "worker/drafters/searching_drafter.h"

// Decodes with a drafter that searches, and writes every proposal to a safetensors file, for tests to set
// beside PyTorch's. Proposal NAME has these tensors:
//   NAME.history   all tokens so far
//   NAME.accepted  the nodes that the step before it accepted
//   NAME.paths     [rows, kMaxDraftDepth]: the drafts that each row of its passes follows, padded with -1
//   NAME.logits    [rows, draft vocabulary]
namespace gorgon {
namespace {

constexpr int kSlotPages = 32;

HostTensor tensor_of(std::string name, const std::vector<int32_t>& numbers) {
  return {std::move(name), {std::ssize(numbers)}, {numbers.begin(), numbers.end()}, DType::F32};
}

class Session {
 public:
  explicit Session(const Rank& rank) : rank_(&rank), worker_(rank.start_worker()) {}

  // Takes the pages that hold the `cached` tokens from slot 0, and copies the last if it is partly filled.
  void admit(int slot, std::vector<TokenId> tokens, int cached) {
    slot_ = SlotId{slot};
    tokens_ = std::move(tokens);
    Admission& admission = plan_.admissions.emplace_back();
    admission.slot = slot_;
    // Typical acceptance takes many of a random drafter's drafts.
    admission.sampler = {.prompt_length = static_cast<int>(tokens_.size()),
                         .temperature = 1,
                         .acceptance = Acceptance::Typical};
    admission.tokens = tokens_;
    admission.cached = cached;
    const int shared = cached / kPageTokens;
    for (int page = 0; page < kSlotPages; ++page)
      plan_.page_edits.push_back({slot_, page, PageId{page < shared ? page : slot * kSlotPages + page}});
    if (cached % kPageTokens != 0)
      plan_.page_copies.push_back({PageId{shared}, PageId{slot * kSlotPages + shared}});
  }

  // It drafts if the proposal has a name.
  void step(SegmentKind kind, int rows, int sampled_rows, const std::string& name) {
    plan_.segments.push_back({slot_, kind, rows, sampled_rows});
    plan_.draft_nodes = name.empty() ? 1 : kMaxTreeNodes;
    worker_->submit(std::exchange(plan_, {}));
    const SegmentResult result = worker_->collect().segments.at(0);
    tokens_.insert(tokens_.end(), result.tokens.begin(), result.tokens.end());
    if (name.empty()) return;
    tensors_.push_back(tensor_of(name + ".history", tokens_));
    tensors_.push_back(tensor_of(name + ".accepted", result.accepted_nodes));
    note_passes(name);
  }

  const std::vector<TokenId>& tokens() const { return tokens_; }
  const std::vector<HostTensor>& tensors() const { return tensors_; }

 private:
  void note_passes(const std::string& name) {
    HostTensor paths{name + ".paths", {0, kMaxDraftDepth}, {}, DType::F32};
    HostTensor logits{name + ".logits", {}, {}, DType::F32};
    std::vector<std::vector<float>> above;
    for (const auto& [level, share] :
         dynamic_cast<const SearchingDrafter&>(worker_->first_drafter()).passes()) {
      const std::vector<RowInfo> rows = read_array(rank_->backend(), level.rows, level.row_count());
      const std::vector<int32_t> parents = read_array(rank_->backend(), level.parent_rows, level.row_count());
      std::vector<std::vector<float>> here(rows.size(), std::vector<float>(kMaxDraftDepth, kNoToken));
      for (size_t row = 0; row < rows.size(); ++row) {
        if (level.depth > 0) {
          here[row] = above[parents[row]];
          here[row][level.depth - 1] = static_cast<float>(rows[row].token);
        }
        paths.values.insert(paths.values.end(), here[row].begin(), here[row].end());
      }
      above = std::move(here);
      paths.shape[0] += level.row_count();
      logits.shape = {paths.shape[0], append_whole_rows(*rank_, share, logits)};
    }
    tensors_.insert(tensors_.end(), {paths, logits});
  }

  const Rank* rank_;
  std::unique_ptr<Worker> worker_;
  StepPlan plan_;
  SlotId slot_{};
  std::vector<TokenId> tokens_;
  std::vector<HostTensor> tensors_;
};

class DumpDrafts : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("tokens", tokens_, "The prompt: more than two pages of token ids").required();
    options.add("output", output_, "The file to write").required();
    options.add("steps", steps_, "Trees to verify").at_least(1).at_most(32);
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    const Rank rank(invocation.world, flags_);
    Session session(rank);
    const auto prompt = static_cast<int>(tokens_.size());
    session.admit(0, tokens_, 0);
    session.step(SegmentKind::Chain, prompt / 2, 0, "");
    session.step(SegmentKind::Chain, prompt - prompt / 2, 1, "prompt");
    for (int step = 0; step < steps_; ++step)
      session.step(SegmentKind::Tree, kMaxTreeNodes, kMaxTreeNodes, "tree" + std::to_string(step));
    session.step(SegmentKind::Tree, kMaxTreeNodes, kMaxTreeNodes, "");
    session.step(SegmentKind::Tree, 1, 1, "");
    session.step(SegmentKind::Tree, 1, 1, "after_plain_steps");

    // Each goes on with another token than slot 0 did.
    const std::vector<TokenId> first = session.tokens();
    const auto branch = [&](int slot, int cached, const std::string& name) {
      std::vector<TokenId> tokens(first.begin(), first.begin() + cached + 1);
      tokens.back() = (tokens.back() + 1) % rank.config().vocab_size;
      session.admit(slot, tokens, cached);
      session.step(SegmentKind::Chain, 1, 1, name);
    };
    const auto last_page = (static_cast<int>(first.size()) - 2) / kPageTokens * kPageTokens;
    branch(1, last_page, "prefix_hit");
    branch(2, last_page - 3, "fork");
    invocation.world.together([&] {
      if (invocation.world.is_leader()) write_safetensors(output_, session.tensors());
    });
    return ExitCode::Done;
  }

 private:
  EngineFlags flags_;
  std::vector<TokenId> tokens_;
  std::filesystem::path output_;
  int steps_ = 1;
};

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) {
  gorgon::DumpDrafts command;
  return gorgon::run_program(command, argc, argv);
}
