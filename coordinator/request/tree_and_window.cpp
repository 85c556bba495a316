#include "coordinator/request/tree_and_window.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "coordinator/request/validation.h"
#include "core/errors.h"

namespace gorgon {
namespace {

constexpr int kMostSinks = 64;  // A GPU reads them one by one, in steps that all requests share.

}  // namespace

MedusaTree own_tree(const SamplingParams& params, const StepLimits& limits) {
  if (params.medusa_choices.empty() && params.medusa_heads_top_k.empty()) return {};
  const TreeReach& reach = limits.tree_choice.reach;
  if (reach.heads == 0) {
    refuse(fmt::format("{} needs Medusa heads, and this engine drafts without them",
                       params.medusa_choices.empty() ? "medusa_heads_top_k" : "medusa_choices"));
  }
  check_count("medusa_heads_top_k, with one for each head,", params.medusa_heads_top_k.size(), reach.heads);
  MedusaTree tree = limits.tree_choice.usual;
  try {
    if (!params.medusa_choices.empty())
      tree = read_medusa_choices(fmt::format("{}", params.medusa_choices), reach.heads);
  } catch (const InputError& error) {
    refuse(error.what());
  }
  tree = pruned(tree, params.medusa_heads_top_k);
  if (const int ranks = reach_of(tree).ranks; ranks > reach.ranks)
    refuse(fmt::format("medusa_choices has the rank {}; ranks must be from 0 to {}", ranks - 1,
                       reach.ranks - 1));
  if (tree.size() > limits.node_chances.size()) {
    refuse(
        fmt::format("medusa_choices has {} drafts with their ancestors; this engine's trees have at most {}",
                    tree.size() - 1, limits.node_chances.size() - 1));
  }
  return tree;
}

AttentionWindow window_for(const SamplingParams& params, const StepLimits& limits) {
  if (params.attention_window == 0 && params.sink_tokens == 0) return limits.window;
  const int widest = limits.window.size;
  const AttentionWindow window{params.attention_window > 0 ? params.attention_window : widest,
                               params.sink_tokens};
  if (window.size == 0) refuse("sink_tokens needs attention_window");
  if (widest > 0 && window.size > widest)
    refuse(fmt::format("attention_window must be at most the engine's own, {}; got {}", widest, window.size));
  const int most =
      std::min(window.size - AttentionWindow::kLeastRecent, std::max(kMostSinks, limits.window.sinks));
  if (window.sinks > most)
    refuse(fmt::format("sink_tokens must be from 0 to {} in this window; got {}", most, window.sinks));
  return window;
}

}  // namespace gorgon
