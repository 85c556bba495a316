#include "worker/verifier.h"

#include <algorithm>
#include <stdexcept>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

TokenScore token_score(const RowScore& score) {
  const auto* end = std::ranges::find(score.top, kNoToken, &TokenLogprob::token);
  return {score.logprob, {std::begin(score.top), end}, score.raw_logprob};
}

}  // namespace

Verifier::Verifier(const StepLimits& limits, const BatchBuilder& builder, Arena& arena,
                   Collectives& collectives)
    : backend_(&arena.backend()),
      collectives_(&collectives),
      builder_(&builder),
      vocab_(limits.vocab_size, collectives),
      max_rows_(limits.max_sampled_rows),
      owned_capacity_(rows_each(max_rows_)),
      shard_logits_(vocab_.allocate_logits(owned_capacity_ * collectives.size(), arena)),
      processed_(arena.matrix(owned_capacity_, limits.vocab_size, DType::F32)),
      draft_logits_(arena.matrix(kMaxDraftLogitRows, limits.vocab_size, DType::F32)),
      winners_(static_cast<size_t>(limits.max_sampled_rows) * ceil_div(limits.vocab_size, kVocabTile), arena,
               collectives),
      distributions_(arena.array<Distribution>(limits.max_sampled_rows)),
      merits_(arena.matrix(1, max_rows_, DType::F32)),
      outcomes_(arena.array<Outcome>(shard_logits_.rows)),
      scores_(arena.array<RowScore>(shard_logits_.rows)),
      verdicts_(arena.array<Verdict>(limits.slot_count)),
      last_rows_(arena.array<int32_t>(limits.slot_count)) {
  if (collectives.size() > 1) {
    gathered_logits_ = vocab_.allocate_logits(shard_logits_.rows, arena);
    whole_logits_ = arena.matrix(owned_capacity_, limits.vocab_size, DType::F32);
  }
  for (Readback& readback : readbacks_) {
    readback.outcomes = backend_->allocate_host(limits.max_sampled_rows * sizeof(Outcome));
    readback.scores = backend_->allocate_host(limits.max_sampled_rows * sizeof(RowScore));
  }
}

SamplingNeeds Verifier::stage(const StepPlan& plan) {
  const size_t vocab = draft_logits_.cols;
  const auto draft_rows = static_cast<int>(plan.draft_logits.size() / vocab);
  SamplingNeeds needs{.whole_logits = draft_rows > 0};
  int sampled_rows = 0;
  for (const Segment& segment : plan.segments) {
    if (segment.sampled_rows == 0) continue;
    sampled_rows += segment.sampled_rows;
    needs.whole_logits |= needs_whole_logits(builder_->sampler(segment.slot));
    needs.typical |= segment.kind == SegmentKind::Tree && accepts_typical(builder_->sampler(segment.slot));
    needs.scores |= is_scored(builder_->sampler(segment.slot));
  }
  if (draft_rows > kMaxDraftLogitRows || sampled_rows > max_rows_) {
    throw std::logic_error("a plan samples more rows than the step limits allow");
  }
  for (int row = 0; row < draft_rows; ++row) {
    backend_->upload(draft_logits_.row(row), plan.draft_logits.data() + row * vocab, vocab * sizeof(float));
  }
  return needs;
}

void Verifier::project(const Matrix& hidden, const Matrix& lm_head) {
  if (hidden.rows > 0) backend_->linear(hidden, lm_head, shard_logits_.first(hidden.rows));
}

DraftContext Verifier::verify(const RowBatch& batch, const Matrix& hidden, const KvCache& cache,
                              SamplingNeeds needs, RowMasks masks) {
  const SlotTable& table = builder_->table();
  Matrix logits = shard_logits_.first(hidden.rows);
  const Range rows = needs.whole_logits ? owned_rows(hidden.rows) : Range{0, hidden.rows};
  if (hidden.rows > 0) {
    if (needs.whole_logits) logits = whole_logits(logits);
    choose_tokens(rows, logits, needs.whole_logits, masks);
    if (needs.whole_logits) share(outcomes_, hidden.rows);
  }
  if (needs.typical) weigh_typical_drafts(batch, rows);
  backend_->run({Verify{.table = table,
                        .segments = builder_->segments(),
                        .segment_count = batch.segment_count(),
                        .typical_merits = merits_.row<float>(0),
                        .masks = masks,
                        .outcomes = outcomes_,
                        .verdicts = verdicts_,
                        .last_rows = last_rows_}});
  if (needs.scores) {
    backend_->run({ScoreRows{table, builder_->sampled() + rows.begin, outcomes_ + rows.begin, distributions_,
                             logits, processed_, scores_ + rows.begin}});
    share(scores_, hidden.rows);
  }
  if (batch.trees.longest > 1) {
    for (const KvWords& part : cache.parts())
      backend_->run({CompactKv{part, batch.segments, verdicts_, batch.trees.segments.size()}});
  }
  return {.table = table,
          .segments = builder_->segments(),
          .verdicts = verdicts_,
          .segment_count = batch.segment_count(),
          .hidden = hidden,
          .last_rows = last_rows_,
          .batch = batch,
          .outcomes = outcomes_,
          .own_trees = builder_->own_trees()};
}

Range Verifier::owned_rows(int rows) const {
  const int first = collectives_->rank() * rows_each(rows);
  return {std::min(first, rows), std::min(first + rows_each(rows), rows)};
}

template <class Element>
void Verifier::share(Element* by_row, int rows) {
  if (collectives_->size() == 1) return;
  const size_t each = rows_each(rows);
  collectives_->all_gather(by_row + collectives_->rank() * each, by_row, each * sizeof(Element));
}

Matrix Verifier::whole_logits(const Matrix& shard) {
  const int ranks = collectives_->size();
  if (ranks == 1) return shard;
  const int each = rows_each(shard.rows);
  collectives_->all_to_all(shard.data, gathered_logits_.data, each * shard.row_bytes());
  backend_->run(
      {JoinShards{gathered_logits_.first(ranks * each), whole_logits_.first(each), ranks, kVocabUnit}});
  return whole_logits_.first(owned_rows(shard.rows).size());
}

void Verifier::choose_tokens(Range rows, const Matrix& logits, bool whole, RowMasks masks) {
  const int tiles = whole ? ceil_div(logits.cols, kVocabTile) : vocab_.tiles();
  const Matrix processed = whole ? processed_.first(rows.size()) : Matrix{};
  backend_->run({DrawFromTiles{.table = builder_->table(),
                               .sampled = builder_->sampled() + rows.begin,
                               .logits = logits,
                               .first_token = whole ? 0 : vocab_.mine.begin,
                               .tiles = tiles,
                               .processed = processed,
                               .winners = winners_.mine(),
                               .masks = masks.from_row(rows.begin)}});
  backend_->run({ChooseTokens{
      .table = builder_->table(),
      .sampled = builder_->sampled() + rows.begin,
      .row_count = logits.rows,
      .winners = whole ? winners_.mine() : winners_.gather(static_cast<size_t>(logits.rows) * tiles),
      .parts = whole ? 1 : collectives_->size(),
      .tiles = tiles,
      .processed = processed,
      .draft_logits = draft_logits_,
      .outcomes = outcomes_ + rows.begin,
      .distributions = distributions_}});
}

void Verifier::weigh_typical_drafts(const RowBatch& batch, Range owned) {
  backend_->run({WeighTypicalDrafts{builder_->table(), builder_->segments(), batch.trees.segments.size(),
                                    owned, processed_, distributions_, merits_.row<float>(0)}});
  collectives_->all_reduce(merits_);
}

void Verifier::start_readback(int readback, const RowBatch& batch, SamplingNeeds needs) {
  if (batch.sampled_count == 0) return;
  const Readback& host = readbacks_.at(readback);
  backend_->download(host.outcomes.get(), outcomes_, batch.sampled_count * sizeof(Outcome));
  if (needs.scores) backend_->download(host.scores.get(), scores_, batch.sampled_count * sizeof(RowScore));
}

std::vector<SegmentResult> Verifier::results(int readback, const std::vector<Segment>& segments,
                                             const std::vector<SamplerSettings>& samplers) const {
  const auto* outcome = static_cast<const Outcome*>(readbacks_.at(readback).outcomes.get());
  const auto* score = static_cast<const RowScore*>(readbacks_.at(readback).scores.get());
  std::vector<SegmentResult> results(segments.size());
  for (size_t index = 0; index < segments.size(); ++index) {
    SegmentResult& result = results[index];
    // Parents come before their children, so the kept rows are already in the order of the path.
    for (int row = 0; row < segments[index].sampled_rows; ++row, ++outcome, ++score) {
      result.padding_rows = outcome->pads != 0 ? result.padding_rows + 1 : 0;
      if (outcome->kept == 0) continue;
      result.tokens.push_back(outcome->token);
      if (segments[index].kind == SegmentKind::Tree && row > 0) result.accepted_nodes.push_back(row);
      if (is_scored(samplers[index])) result.scores.push_back(token_score(*score));
    }
  }
  return results;
}

}  // namespace gorgon
