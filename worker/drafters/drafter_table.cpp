#include "worker/drafters/drafter_table.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "worker/drafters/dflash/dflash_drafter.h"
#include "worker/drafters/dflash/dflash_layout.h"
#include "worker/drafters/eagle/eagle_drafter.h"
#include "worker/drafters/lookahead/lookahead_drafter.h"
#include "worker/drafters/medusa/medusa_drafter.h"
#include "worker/drafters/model/model_drafter.h"
#include "worker/drafters/ngram/ngram_drafter.h"
#include "worker/drafters/recurrent/recurrent_heads.h"

namespace gorgon {
namespace {

constexpr std::array kTable{
    DrafterEntry{.kind = DrafterKind::Medusa,
                 .name = "medusa",
                 .title = "Medusa heads",
                 .make = make_medusa_drafter,
                 .likes_lookups = true},
    DrafterEntry{.kind = DrafterKind::Recurrent,
                 .name = "recurrent",
                 .title = "recurrent heads",
                 .make = make_recurrent_drafter,
                 .is_described_by = describes_recurrent_heads,
                 .likes_lookups = true},
    // Before EAGLE-3, whose draft_vocab_size it may share.
    DrafterEntry{.kind = DrafterKind::DFlash,
                 .name = "dflash",
                 .title = "a DFlash drafter",
                 .make = make_dflash_drafter,
                 .is_described_by = describes_dflash,
                 .rows_per_sequence = kMaxStepTokens},
    DrafterEntry{.kind = DrafterKind::Eagle3,
                 .name = "eagle3",
                 .title = "an EAGLE-3 drafter",
                 .make = make_eagle_drafter,
                 .is_described_by = describes_eagle3},
    DrafterEntry{.kind = DrafterKind::Model,
                 .name = "model",
                 .title = "a draft model",
                 .make = make_model_drafter,
                 .flag = "--draft-model",
                 .is_asked_for = [](const WorkerOptions& options) { return !options.draft_model.empty(); }},
    DrafterEntry{.kind = DrafterKind::Lookahead,
                 .name = "lookahead",
                 .title = "lookahead decoding",
                 .make = make_lookahead_drafter,
                 .flag = "--lookahead",
                 .is_asked_for = [](const WorkerOptions& options) { return options.lookahead.has_value(); }},
    DrafterEntry{.kind = DrafterKind::Ngram,
                 .name = "ngram",
                 .title = "n-gram lookup",
                 .make = make_ngram_drafter,
                 .merges = true},
};

}  // namespace

std::span<const DrafterEntry> drafter_table() { return kTable; }

const DrafterEntry& drafter_for(const std::filesystem::path& heads) {
  for (const DrafterEntry& entry : kTable) {
    if (!heads.empty() && entry.is_described_by != nullptr && entry.is_described_by(heads)) return entry;
  }
  return kTable.front();
}

const DrafterEntry* leading_drafter(std::span<const DrafterKind> kinds) {
  const DrafterEntry* leader = nullptr;
  for (const DrafterEntry& entry : kTable) {
    if (entry.merges || std::ranges::count(kinds, entry.kind) == 0) continue;
    if (leader != nullptr) {
      throw InputError(fmt::format("--drafter takes {} or {}, not both; either goes with ngram", leader->name,
                                   entry.name));
    }
    leader = &entry;
  }
  return leader;
}

std::vector<std::unique_ptr<Drafter>> make_drafters(DrafterSetup setup) {
  const WorkerOptions& options = setup.options;
  if (options.max_draft_len < 0 || options.max_draft_len >= kMaxTreeNodes) {
    throw InputError(fmt::format("--max-draft-len is {}, but must be from 1 to {}", options.max_draft_len,
                                 kMaxTreeNodes - 1));
  }
  const DrafterEntry* leader = leading_drafter(options.drafters);
  std::vector<std::unique_ptr<Drafter>> drafters;
  for (const DrafterEntry& entry : kTable) {
    const bool wanted =
        entry.merges ? std::ranges::count(options.drafters, entry.kind) > 0 : &entry == leader;
    if (wanted) setup.earlier_chances = drafters.emplace_back(entry.make(setup))->node_chances();
  }
  return drafters;
}

}  // namespace gorgon
