#include "worker/drafters/make_drafters.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/errors.h"
#include "worker/drafters/eagle/eagle_drafter.h"
#include "worker/drafters/medusa/medusa_drafter.h"
#include "worker/drafters/ngram/ngram_drafter.h"

namespace gorgon {
namespace {

constexpr int kRandomHeads = 4;

int max_drafts(const WorkerOptions& options) {
  if (options.max_draft_len < 0 || options.max_draft_len >= kMaxTreeNodes) {
    throw InputError(fmt::format("--max-draft-len is {}, but must be from 1 to {}", options.max_draft_len,
                                 kMaxTreeNodes - 1));
  }
  return options.max_draft_len == 0 ? kMaxTreeNodes - 1 : options.max_draft_len;
}

MedusaWeights medusa_weights(const WorkerOptions& options, const Model& model, Arena& arena) {
  if (!options.heads.empty()) {
    return load_medusa_weights(options.heads, options.medusa_heads, model.config(), model.shard(),
                               model.precision(), model.lm_head(), arena);
  }
  if (!options.random_weights)
    throw InputError("--drafter medusa needs --heads; `gorgon train-heads` makes some");
  return random_medusa_weights(random_medusa_shape(options, model.config()), model.config(), model.shard(),
                               model.precision(), model.lm_head(), arena);
}

EagleWeights eagle_weights(const WorkerOptions& options, const Model& model, Arena& arena) {
  if (options.random_weights) return random_eagle_weights(options.heads, model, arena);
  if (options.heads.empty()) throw InputError("--drafter eagle3 needs --heads");
  return load_eagle_weights(options.heads, model, arena);
}

// The stored tree was made for all heads, so it loses its deep nodes if fewer are used.
MedusaTree without_nodes_below(const MedusaTree& tree, int depth) {
  MedusaTree kept;
  std::vector<int> places;
  for (TreeNode node : tree) {
    places.push_back(static_cast<int>(kept.size()));
    if (node.depth > 0) node.parent = places[node.parent];
    if (node.depth <= depth) kept.push_back(node);
  }
  return kept;
}

MedusaTree medusa_tree(const WorkerOptions& options, int heads) {
  const std::filesystem::path stored = options.heads / "medusa_choices.json";
  MedusaTree tree;
  if (!options.medusa_choices.empty()) {
    tree = read_medusa_choices(options.medusa_choices, heads);
  } else if (!options.heads.empty() && std::filesystem::exists(stored)) {
    tree = without_nodes_below(
        read_medusa_choices(stored, options.medusa_heads == 0 ? heads : kMaxDraftDepth), heads);
  } else {
    tree = best_tree(typical_accuracies(heads), kMaxTreeNodes - 1);
  }
  if (tree.size() == 1) throw InputError("medusa_choices is empty; for plain decoding, use --drafter none");
  tree.resize(std::min<size_t>(tree.size(), max_drafts(options) + 1));
  return tree;
}

}  // namespace

MedusaShape random_medusa_shape(const WorkerOptions& options, const ModelConfig& config) {
  const int heads = options.medusa_heads > 0 ? options.medusa_heads : kRandomHeads;
  return options.random_heads.value_or(
      MedusaShape{.heads = heads,
                  .own_projections = options.own_head_projections ? heads : 0,
                  .fp8 = config.fp8_weights});
}

std::vector<std::unique_ptr<Drafter>> make_drafters(const WorkerOptions& options, const Model& model,
                                                    const StepLimits& limits, int positions, Arena& weights,
                                                    Arena& workspace, Collectives& collectives) {
  const auto wanted = [&](DrafterKind kind) { return std::ranges::count(options.drafters, kind) > 0; };
  if (wanted(DrafterKind::Eagle3) && wanted(DrafterKind::Medusa))
    throw InputError("--drafter takes medusa or eagle3, not both; either goes with ngram");

  std::vector<std::unique_ptr<Drafter>> drafters;
  if (wanted(DrafterKind::Medusa)) {
    MedusaWeights heads = medusa_weights(options, model, weights);
    MedusaTree tree = medusa_tree(options, heads.heads);
    drafters.push_back(std::make_unique<MedusaDrafter>(std::move(heads), std::move(tree), model,
                                                       limits.slot_count, workspace, collectives));
  }
  if (wanted(DrafterKind::Eagle3)) {
    drafters.push_back(std::make_unique<EagleDrafter>(eagle_weights(options, model, weights), limits,
                                                      positions, max_drafts(options),
                                                      model.precision().activations, workspace, collectives));
  }
  if (wanted(DrafterKind::Ngram)) {
    drafters.push_back(std::make_unique<NgramDrafter>(
        workspace.backend(), drafters.empty() ? std::vector{1.0F} : drafters.back()->node_chances(),
        max_drafts(options)));
  }
  return drafters;
}

}  // namespace gorgon
