#include "worker/batch_builder.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

constexpr int kChangesPerLaunch = 4096;
constexpr int kChainRowUnit = 16;
constexpr int kLeastLookupReach = 2048;

// Exact up to 8, then at most an eighth more, in multiples of 8: tensor cores take rows by eights anyway.
int rounded_size(int size, int capacity) {
  if (size <= 8) return size;
  const int unit = std::max(8, static_cast<int>(std::bit_floor(static_cast<unsigned>(size))) / 8);
  return std::min(round_up(size, unit), capacity);
}

}  // namespace

int slot_positions(const StepLimits& limits) {
  return round_up(limits.max_seq_len + kSlotOverrun, kPageTokens);
}

BatchBuilder::BatchBuilder(const StepLimits& limits, Arena& arena)
    : backend_(&arena.backend()),
      limits_(limits),
      samplers_(limits.slot_count),
      tree_reaches_(limits.slot_count),
      edits_(arena.array<PageEdit>(kChangesPerLaunch)),
      copies_(arena.array<PageCopy>(kChangesPerLaunch)),
      segments_(arena.array<PlacedSegment>(limits.slot_count)),
      segment_infos_(arena.array<SegmentInfo>(limits.slot_count)),
      rows_(arena.array<RowInfo>(limits.max_rows)),
      sampled_(arena.array<SampledRow>(limits.max_rows)),
      sampled_sources_(arena.array<int32_t>(limits.max_rows)) {
  table_.positions = slot_positions(limits);
  table_.slots = arena.array<Slot>(limits.slot_count);
  table_.token_rules = arena.array<TokenRules>(limits.slot_count);
  table_.histories = arena.array<TokenId>(limits.slot_count * table_.positions);
  table_.page_tables = arena.array<PageId>(limits.slot_count * table_.positions / kPageTokens);
  if (limits.window.size == 0) return;
  table_.vocab_size = limits.vocab_size;
  table_.output_indices = arena.array<int32_t>(
      limits.slot_count * OutputIndex::words_per_slot(limits.vocab_size, table_.positions));
  table_.lookup_reach = std::max(limits.window.size, kLeastLookupReach);
}

RowBatch BatchBuilder::stage(const StepPlan& plan, const KvCache& cache, bool round_sizes) {
  for (const Admission& admission : plan.admissions) admit(admission);
  change_pages(plan, cache);
  return place(plan.segments, round_sizes);
}

void BatchBuilder::admit(const Admission& admission) {
  std::vector<int32_t> word_starts{0};
  std::vector<TokenId> word_tokens;
  for (const auto& word : admission.bad_words) {
    word_tokens.insert(word_tokens.end(), word.begin(), word.end());
    word_starts.push_back(static_cast<int32_t>(word_tokens.size()));
  }
  Slot slot;
  slot.sampler = admission.sampler;
  slot.kv_length = admission.cached;
  slot.token_count = static_cast<int32_t>(admission.tokens.size());
  slot.bias_count = static_cast<int32_t>(admission.logit_bias.size());
  slot.end_token_count =
      admission.sampler.min_tokens > 0 ? static_cast<int32_t>(admission.end_tokens.size()) : 0;
  slot.bad_word_count = static_cast<int32_t>(admission.bad_words.size());
  slot.window = admission.window.size > 0 ? admission.window : limits_.window;
  slot.tree_nodes = static_cast<int32_t>(admission.tree.size());
  if (slot.token_count >= table_.positions || slot.tree_nodes > kMaxTreeNodes ||
      slot.bias_count > kMaxLogitBiases || slot.end_token_count > kMaxEndTokens ||
      slot.bad_word_count > kMaxBadWords || word_tokens.size() > kMaxBadWordTokens) {
    throw std::logic_error("an admission does not fit the slot table");
  }

  samplers_.at(static_cast<int>(admission.slot)) = admission.sampler;
  tree_reaches_.at(static_cast<int>(admission.slot)) = reach_of(admission.tree);
  TokenRules& rules = table_.rules(admission.slot);
  upload(&table_.slot(admission.slot), &slot, 1);
  upload(table_.history(admission.slot), admission.tokens.data(), slot.token_count);
  upload(rules.biases, admission.logit_bias.data(), slot.bias_count);
  upload(rules.end_tokens, admission.end_tokens.data(), slot.end_token_count);
  upload(rules.bad_word_starts, word_starts.data(), word_tokens.empty() ? 0 : word_starts.size());
  upload(rules.bad_word_tokens, word_tokens.data(), word_tokens.size());
  upload(rules.tree, admission.tree.data(), slot.tree_nodes);
}

TreeReach BatchBuilder::own_trees() const {
  TreeReach reach;
  for (const PlacedSegment& segment : placed_) {
    if (segment.rows > 0) reach.cover(tree_reaches_[static_cast<int>(segment.slot)]);
  }
  return reach;
}

void BatchBuilder::change_pages(const StepPlan& plan, const KvCache& cache) {
  const auto in_launches = [&]<class Change>(const std::vector<Change>& changes, Change* staged,
                                             auto op_for) {
    for (size_t first = 0; first < changes.size(); first += kChangesPerLaunch) {
      const size_t count = std::min<size_t>(kChangesPerLaunch, changes.size() - first);
      upload(staged, changes.data() + first, count);
      backend_->run({op_for(static_cast<int>(count))});
    }
  };
  in_launches(plan.page_edits, edits_, [&](int count) { return EditPages{table_, edits_, count}; });
  for (const KvWords& part : cache.parts())
    in_launches(plan.page_copies, copies_, [&](int count) { return CopyPages{part, copies_, count}; });
}

RowBatch BatchBuilder::place(const std::vector<Segment>& segments, bool round_sizes) {
  RowBatch batch = lay_out(segments, round_sizes);
  if (round_sizes && !fits(batch)) batch = lay_out(segments, false);
  if (segments.empty() || !fits(batch)) throw std::logic_error("a plan is empty, or passes the step limits");
  // Most steps repeat the one before, and an upload would be a gap between them.
  if (placed_ != uploaded_) upload(segments_, placed_.data(), placed_.size());
  uploaded_ = placed_;
  return batch;
}

bool BatchBuilder::fits(const RowBatch& batch) const {
  return batch.segment_count() <= limits_.slot_count && batch.row_count() <= limits_.max_rows &&
         (!batch.rounded || batch.sampled_count <= limits_.max_sampled_rows);
}

RowBatch BatchBuilder::lay_out(const std::vector<Segment>& segments, bool round_sizes) {
  placed_.clear();
  PlacedSegment next{{.rows = 0, .sampled_rows = 0}};
  const auto add_group = [&](SegmentKind kind) {
    SegmentGroup group{{static_cast<int>(placed_.size()), 0}, {next.first_row, 0}};
    for (const Segment& segment : segments) {
      if (segment.kind != kind) continue;
      placed_.push_back({segment, next.first_row, next.first_sampled, next.first_draft_logits});
      next.first_row += segment.rows;
      next.first_sampled += segment.sampled_rows;
      next.first_draft_logits += segment.draft_logit_rows;
      group.longest = std::max(group.longest, segment.rows);
    }
    group.segments.end = static_cast<int>(placed_.size());
    group.rows.end = next.first_row;
    return group;
  };

  RowBatch batch{rows_, segment_infos_, sampled_sources_, add_group(SegmentKind::Tree), {}, 0, round_sizes};
  batch.trees_in_tails = true;
  int padding = 0;
  if (round_sizes) {
    batch.trees.segments.end = rounded_size(batch.trees.segments.end, limits_.slot_count);
    placed_.resize(batch.trees.segments.end, next);
    padding =
        rounded_size(next.first_row, std::min(limits_.max_sampled_rows, limits_.max_rows)) - next.first_row;
    batch.trees.rows.end = next.first_row += padding;
  }
  batch.chains = add_group(SegmentKind::Chain);
  if (round_sizes && batch.chains.rows.size() > 0) {
    batch.chains.rows.end = round_up(batch.chains.rows.end, kChainRowUnit);
    batch.chains.longest = batch.chains.rows.size();
  }
  batch.sampled_count = next.first_sampled + padding;
  return batch;
}

void BatchBuilder::derive_rows(const RowBatch& batch) {
  backend_->run({PrepareRows{.table = table_,
                             .segments = segments_,
                             .segment_count = batch.segment_count(),
                             .row_count = batch.row_count(),
                             .sampled_count = batch.sampled_count,
                             .uniform_tails = backend_->deterministic(),
                             .rows = rows_,
                             .segment_infos = segment_infos_,
                             .sampled = sampled_,
                             .sampled_sources = sampled_sources_}});
}

}  // namespace gorgon
