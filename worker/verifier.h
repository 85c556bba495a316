#pragma once

#include <array>
#include <vector>

#include "kernels/shared/sampling_ops.h"
#include "worker/batch_builder.h"
#include "worker/drafters/drafter.h"
#include "worker/model/vocab_gather.h"

namespace gorgon {

// The optional work that some sequence of a step asks for.
struct SamplingNeeds {
  bool whole_logits = false;
  bool scores = false;
  bool typical = false;
};

// From hidden states to accepted tokens: the one sampler and verifier behind every drafter.
// Greedy and temperature-only steps exchange each vocabulary tile's winner. In others, rows are dealt out to
// owners, which get their whole logits and tell all ranks the outcome.
class Verifier {
 public:
  static constexpr int kReadbacks = 2;  // One for each step in flight.

  Verifier(const StepLimits& limits, const BatchBuilder& builder, Arena& arena, Collectives& collectives);

  // Uploads the caller's draft logits, if the plan has any.
  SamplingNeeds stage(const StepPlan& plan);

  // Queues this rank's share of the logits.
  void project(const Matrix& hidden, const Matrix& lm_head);

  // Then queues sampling, verification and the moves of accepted KV. It can be recorded.
  DraftContext verify(const RowBatch& batch, const Matrix& hidden, const KvCache& cache, SamplingNeeds needs,
                      RowMasks masks);

  void start_readback(int readback, const RowBatch& batch, SamplingNeeds needs);
  // Once the backend has got that far. `samplers` are the segments' settings.
  std::vector<SegmentResult> results(int readback, const std::vector<Segment>& segments,
                                     const std::vector<SamplerSettings>& samplers) const;

  // This rank's share of the latest step's logits.
  Matrix logits(int rows) const { return shard_logits_.first(rows); }

 private:
  struct Readback {
    Buffer outcomes;
    Buffer scores;
  };

  int rows_each(int rows) const { return ceil_div(rows, collectives_->size()); }
  Range owned_rows(int rows) const;
  // Of the owned rows.
  Matrix whole_logits(const Matrix& shard);
  void choose_tokens(Range rows, const Matrix& logits, bool whole, RowMasks masks);
  void weigh_typical_drafts(const RowBatch& batch, Range owned);
  // Gives every rank the owners' elements of an array by sampled row.
  template <class Element>
  void share(Element* by_row, int rows);

  Backend* backend_;
  Collectives* collectives_;
  const BatchBuilder* builder_;
  VocabSplit vocab_;
  int max_rows_;
  int owned_capacity_;
  Matrix shard_logits_;
  Matrix gathered_logits_;  // These two only with several ranks.
  Matrix whole_logits_;
  Matrix processed_;
  Matrix draft_logits_;
  GatheredArray<TileWinner> winners_;
  Distribution* distributions_;
  Matrix merits_;
  Outcome* outcomes_;
  RowScore* scores_;
  Verdict* verdicts_;
  int32_t* last_rows_;
  std::array<Readback, kReadbacks> readbacks_;
};

}  // namespace gorgon
