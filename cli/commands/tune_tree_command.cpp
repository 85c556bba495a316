#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "cli/command.h"
#include "cli/flags/conversation_flags.h"
#include "cli/flags/engine_flags.h"
#include "core/io/replace_file.h"
#include "core/io/report.h"
#include "tools/bench/step_costs.h"
#include "tools/train/guesses.h"
#include "tools/train/medusa/medusa_pass.h"
#include "tools/train/trees/tree_picture.h"
#include "tools/train/trees/tree_sizes.h"
#include "worker/drafters/medusa/medusa_drafter.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr int kScoredRows = 256;
constexpr int kCachedRows = 4096;
// The shares of a time budget by which the first two phases end.
constexpr double kRepliesWritten = 0.5;
constexpr double kHeadsMeasured = 0.75;
constexpr double kLongestBudget = 1e9;  // What the clock can count.

// Tells all ranks, by rank 0's clock, whether a share of the time has passed.
class TimeBudget {
 public:
  TimeBudget(double seconds, World& world) : seconds_(seconds), world_(&world) {}

  std::optional<Clock::time_point> end_of(double share) const {
    if (seconds_ == 0) return std::nullopt;
    const std::chrono::duration<double> span(std::min(share * seconds_, kLongestBudget));
    return start_ + std::chrono::duration_cast<Clock::duration>(span);
  }

  std::function<bool()> test_for(double share) const {
    return [this, end = end_of(share)] {
      bool over = end && Clock::now() > *end;
      world_->broadcast(&over, sizeof over);
      return over;
    };
  }

 private:
  Clock::time_point start_ = Clock::now();
  double seconds_;
  World* world_;
};

std::string summary_of(const TreeSize& size) {
  return fmt::format("{} drafts: {:.2f} tokens per step, {:.2f} times the speed of plain decoding",
                     size.drafts, size.tokens_per_step, size.speedup);
}

std::string as_text(const std::vector<TreeSize>& sizes, const TreeSize& chosen) {
  std::string text = "drafts  tokens/step  ms/step  speed-up\n";
  for (const TreeSize& size : sizes) {
    text += fmt::format("{:6}  {:11.2f}  {:7.2f}  {:8.2f}\n", size.drafts, size.tokens_per_step, size.step_ms,
                        size.speedup);
  }
  if (any_tree_pays(sizes)) return text + fmt::format("\nExpected at batch 1 with {}\n", summary_of(chosen));
  return text + fmt::format(
                    "\nNo tree pays: plain decoding is faster than each of these. Train the heads on more "
                    "replies, or use --drafter ngram.\nThe file holds {}\n",
                    summary_of(chosen));
}

std::string as_json(const std::vector<TreeSize>& sizes, const TreeSize& chosen, const MedusaTree& tree,
                    size_t replies) {
  const auto describe = [](const TreeSize& size) {
    Report report;
    report.add("drafts", size.drafts).add("tokens_per_step", size.tokens_per_step);
    report.add("step_ms", size.step_ms).add("speedup", size.speedup);
    return report;
  };
  std::vector<Report> rows;
  std::ranges::transform(sizes, back_inserter(rows), describe);
  Report report = describe(chosen);
  report.add("pays", any_tree_pays(sizes)).add("replies", replies);
  return report.add_json("medusa_choices", to_medusa_choices(tree)).add("sizes", rows).json();
}

int mean_context(const std::vector<Conversation>& conversations) {
  int64_t sum = 0;
  for (const Conversation& conversation : conversations)
    sum += (conversation.prompt_length + conversation.length()) / 2;
  return static_cast<int>(sum / std::ssize(conversations));
}

bool same_place(const fs::path& a, const fs::path& b) {
  std::error_code ignored;  // A pipe has no canonical name.
  return weakly_canonical(absolute(a), ignored) == weakly_canonical(absolute(b), ignored);
}

class TuneTree : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("output", output_, "The tree, as medusa_choices JSON").required().value_name("FILE");
    options.add("svg", picture_, "A picture of it (default: the output's name with .svg)").value_name("FILE");
    options.add("seconds", seconds_, "A time budget, within which it takes fewer replies and timings")
        .at_least(0);
    conversations_.own_count = 256;
    conversations_.options.seed = 1;  // Not the prompts that train-heads makes by default.
    declare_conversations(options, conversations_);
    declare_engine(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    if (picture_.empty()) picture_ = fs::path(output_).replace_extension(".svg");
    world.together([&] { check_flags(world); });
    flags_.drafters = {DrafterKind::Medusa};
    flags_.worker.whole_medusa_blocks = true;
    flags_.least_exchange_rows = kGpuPrefillRows;
    const Rank rank(world, flags_);
    const TimeBudget budget(seconds_, world);
    conversations_.options.deadline = budget.end_of(kRepliesWritten);
    const auto conversations = conversations_.obtain(rank);
    if (!conversations) return ExitCode::StoppedEarly;

    const int drafts = flags_.worker.max_draft_len > 0 ? flags_.worker.max_draft_len : kMaxTreeNodes - 1;
    const auto worker =
        rank.start_worker(prefill_options(rank.worker_options(), *conversations, rank.backend().is_gpu()));
    StateCache cache(*worker, rank.backend(), kCachedRows);
    MedusaPass pass(dynamic_cast<const MedusaDrafter&>(worker->first_drafter()).weights(), kScoredRows,
                    cache.states().dtype, rank.backend(), rank.collectives());
    const GuessRecord guesses =
        record_guesses(*conversations, cache, pass, world, budget.test_for(kHeadsMeasured));
    if (world.is_leader()) warn_if_few(guesses, "give it more prompts or more time");
    const auto costs =
        measure_step_costs(*worker, mean_context(*conversations), drafts + 1, world, budget.test_for(1));

    MedusaTree tree = tune_tree(guesses, drafts);
    const std::vector<TreeSize> sizes = weigh_sizes(costs, guesses);
    const TreeSize chosen = flags_.engine.fixed_tree
                                ? sizes.back()
                                : std::ranges::max(std::span(sizes).subspan(1), {}, &TreeSize::speedup);
    tree.resize(chosen.drafts + 1);
    world.together([&] {
      if (!world.is_leader()) return;
      write_text_file(output_, to_medusa_choices(tree) + '\n');
      write_text_file(picture_, draw_tree(tree, summary_of(chosen)));
    });
    invocation.print(invocation.json ? as_json(sizes, chosen, tree, guesses.replies.size())
                                     : as_text(sizes, chosen));
    return ExitCode::Done;
  }

 private:
  void check_flags(const World& world) const {
    if (flags_.drafters && *flags_.drafters != std::vector{DrafterKind::Medusa}) {
      throw InputError("--drafter: only Medusa heads have a tree to tune");
    }
    if (!world.is_leader()) return;
    if (same_place(picture_, output_)) throw InputError("--svg and --output name the same file");
    for (const fs::path& file : {output_, picture_}) {
      // A new file takes the old one's place, which must not befall a device or a pipe.
      const fs::path folder = absolute(file).parent_path();
      if ((exists(file) && !is_regular_file(file)) || folder == "/dev" || !is_directory(folder)) {
        throw InputError(
            fmt::format("cannot write {}: it must be a regular file in a folder that exists", file.string()));
      }
      if (access(folder.c_str(), W_OK) != 0) {
        throw InputError(
            fmt::format("cannot write {}: {}", file.string(), std::generic_category().message(errno)));
      }
      for (const fs::path& input : {conversations_.prompts, conversations_.replies, conversations_.data}) {
        if (!input.empty() && same_place(input, file))
          throw InputError(fmt::format("{} holds this run's data, and would be overwritten", file.string()));
      }
    }
  }

  fs::path output_;
  fs::path picture_;
  double seconds_ = 0;
  ConversationSource conversations_;
  EngineFlags flags_;
};

}  // namespace

std::unique_ptr<Command> make_tune_tree_command() { return std::make_unique<TuneTree>(); }

}  // namespace gorgon
