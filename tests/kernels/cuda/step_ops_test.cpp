#include "comm/collectives/solo_collectives.h"
#include "kernels/shared/ops.h"
#include "tests/harness/dice.h"
#include "tests/kernels/cuda/fixture.h"
#include "worker/drafters/ngram/ngram_drafter.h"
#include "worker/verifier.h"

// The shared operators, in the order of a step. Both sides get the very same logits, so every token,
// draft and moved KV word must agree.
namespace gorgon {
namespace {

constexpr int kVocab = 9000;  // Three tiles, the last one ragged.
constexpr int kWidth = 64;
constexpr int kSlots = 8;
constexpr int kSlotPages = 16;
constexpr int kHeads = 4;
constexpr int kPrompt = 20;
constexpr int kLikelyTokens = 12;

class Steps {
 public:
  explicit Steps(Side& side) : side_(side) {
    for (int layer = 0; layer < 2; ++layer) {
      fill_random(side.backend, kv_matrix(layer), 1, layer);
    }
    // A few tokens stand out, so that drafts are often right and histories repeat themselves.
    fill_random(side.backend, lm_head_.first(kLikelyTokens), 9, 7);
  }

  Values run() {
    StepPlan plan = first_plan();
    for (int step = 0; step < 5; ++step) {
      run_step(plan);
      plan = {};
      if (step == 1) plan.page_copies = {{PageId{0}, PageId{kSlots * kSlotPages}}};
      for (int slot = 0; slot < kSlots; ++slot) {
        const int rows = dice_.pick({1, 7, 64, 64});
        plan.segments.push_back({SlotId{slot}, SegmentKind::Tree, rows, rows});
      }
    }
    EXPECT_GT(accepted_, 10);
    return joined(joined(seen_, side_.values(kv_matrix(0))), side_.values(kv_matrix(1)));
  }

 private:
  static StepLimits limits() {
    return {.vocab_size = kVocab,
            .max_seq_len = kSlotPages * kPageTokens - kSlotOverrun,
            .slot_count = kSlots,
            .max_rows = 512,
            .max_sampled_rows = 512};
  }

  static ModelConfig config() {
    ModelConfig made;
    made.layer_count = 2;
    made.head_dim = 64;
    return made;
  }

  Matrix kv_matrix(int layer) const {
    const KvLayer kv = cache_.layer(layer);
    return {kv.data, kv.dtype, kSlots * kSlotPages + 1, static_cast<int>(kv.page_elements()),
            kv.page_elements()};
  }

  StepPlan first_plan() {
    const std::vector<SamplerSettings> samplers{
        {.logprobs = 5, .prompt_logprobs = 2},
        {.temperature = 1},
        {.temperature = 4, .top_k = 6, .logprobs = 8, .normalize_logprobs = true},
        {.temperature = 3, .top_p = 0.8F, .top_p_decay = 0.9F, .top_p_min = 0.3F, .top_p_reset_id = 3},
        {.min_tokens = 9,
         .temperature = 2,
         .min_p = 0.05F,
         .repetition_penalty = 1.1F,
         .presence_penalty = 0.3F,
         .frequency_penalty = 0.2F},
        {.no_repeat_ngram_size = 2, .logprobs = 3, .score_processed = true},
        {.temperature = 2, .acceptance = Acceptance::Typical},
        {.temperature = 3, .top_k = 40, .top_p = 0.9F}};
    StepPlan plan;
    for (int slot = 0; slot < kSlots; ++slot) {
      Admission admission{SlotId{slot}, samplers[slot], dice_.tokens(kPrompt, kLikelyTokens)};
      admission.sampler.seed = slot;
      admission.sampler.prompt_length = kPrompt;
      Segment segment{SlotId{slot}, SegmentKind::Chain, kPrompt, slot == 0 ? kPrompt : 1};
      if (slot == 4)
        admission = {admission.slot, admission.sampler, admission.tokens, 0, {{5, 2}, {8000, 25}},
                     {1, 2},         {{3}, {4, 5}}};
      if (slot == kSlots - 1) {
        // Its last six tokens are a caller's drafts.
        admission.sampler.prompt_length -= 6;
        segment.sampled_rows = 7;
        segment.draft_logit_rows = 6;
        for (int i = 0; i < 6 * kVocab; ++i)
          plan.draft_logits.push_back(dice_.real(0, i % kVocab < kLikelyTokens ? 12 : 1));
      }
      plan.admissions.push_back(admission);
      plan.segments.push_back(segment);
      for (int page = 0; page < kSlotPages; ++page)
        plan.page_edits.push_back({SlotId{slot}, page, PageId{page * kSlots + slot}});
    }
    return plan;
  }

  // One-hot rows pick columns of the output matrix, which no order of summation can round.
  Matrix one_hot_rows(int rows) {
    Values values(static_cast<size_t>(rows) * kWidth);
    for (int row = 0; row < rows; ++row) values[row * kWidth + dice_.between(0, kWidth - 1)] = 1;
    const Matrix matrix = side_.arena.matrix(rows, kWidth, DType::BF16);
    write_matrix(side_.backend, values, matrix);
    return matrix;
  }

  void run_step(const StepPlan& plan) {
    const RowBatch batch = builder_.stage(plan, cache_, plan.admissions.empty());
    const SamplingNeeds needs = verifier_.stage(plan);
    const Matrix hidden = one_hot_rows(batch.sampled_count);
    const Matrix head_states = one_hot_rows(kHeads * kSlots);
    side_.recorded([&] {
      builder_.derive_rows(batch);
      verifier_.project(hidden, lm_head_);
      const DraftContext context = verifier_.verify(batch, hidden, cache_, needs, {});
      draft(context, head_states);
    });
    verifier_.start_readback(0, batch, needs);
    side_.backend.synchronize();

    std::vector<SamplerSettings> samplers;
    for (const Segment& segment : plan.segments) samplers.push_back(builder_.sampler(segment.slot));
    for (const SegmentResult& result : verifier_.results(0, plan.segments, samplers)) note(result);
    for (const RowInfo& row : read_array(side_.backend, batch.rows, batch.row_count())) {
      note({row.token, row.position, row.cell, row.span.end + row.tail_count,
            row.tail_count > 0 && plan.admissions.empty() ? row.tail[row.tail_count - 1] : 0});
    }
    for (const Slot& slot : read_array(side_.backend, builder_.table().slots, kSlots)) {
      note({slot.kv_length, slot.token_count, slot.draft.count});
      for (int node = 1; node < slot.draft.count; ++node)
        note({slot.draft.token(node), slot.draft.parent(node)});
    }
  }

  void draft(const DraftContext& context, const Matrix& head_states) {
    const int tiles = ceil_div(kVocab, kVocabTile);
    side_.backend.linear(head_states, lm_head_, head_logits_);
    side_.backend.run({TopOfTiles{head_logits_, 0, tiles, kMaxTreeNodes, candidates_}});
    side_.backend.run(
        {FillMedusaTree{context.table, context.segments, context.verdicts, kSlots, kHeads, candidates_, 1,
                        tiles * kMaxTreeNodes, kMaxTreeNodes, nullptr, nodes_, kMaxTreeNodes}});
    ngram_.propose(context);
  }

  void note(std::initializer_list<int> numbers) { seen_.insert(seen_.end(), numbers.begin(), numbers.end()); }

  void note(const SegmentResult& result) {
    accepted_ += static_cast<int>(result.accepted_nodes.size());
    seen_.insert(seen_.end(), result.tokens.begin(), result.tokens.end());
    seen_.insert(seen_.end(), result.accepted_nodes.begin(), result.accepted_nodes.end());
    // The offset turns the comparison's relative tolerance into an absolute one.
    for (const TokenScore& score : result.scores) {
      seen_.push_back(score.logprob - 10);
      for (const TokenLogprob other : score.top)
        seen_.insert(seen_.end(), {static_cast<float>(other.token), other.logprob - 10});
    }
  }

  Side& side_;
  Dice dice_{1};
  SoloCollectives alone_{side_.backend};
  KvCache cache_{config(), {.kv_heads = {0, 2}}, DType::BF16, kSlots* kSlotPages + 1, side_.arena};
  BatchBuilder builder_{limits(), side_.arena};
  Verifier verifier_{limits(), builder_, side_.arena, alone_};
  Matrix lm_head_ = side_.random(kVocab, kWidth, DType::BF16);
  Matrix head_logits_ = side_.poisoned(kHeads * kSlots, kVocab, DType::F32);
  Candidate* candidates_ = side_.arena.array<Candidate>(size_t{kHeads} * kSlots * 3 * kMaxTreeNodes);
  const TreeNode* nodes_ = side_.arena.copy_of(best_tree(typical_accuracies(kHeads), kMaxTreeNodes - 1));
  NgramDrafter ngram_{side_.backend, Values(kMaxTreeNodes, 1), kMaxTreeNodes - 1};
  Values seen_;
  int accepted_ = 0;
};

using StepOps = CudaTest;

TEST_F(StepOps, SampleVerifyAndDraftLikeTheCpu) {
  expect_like_cpu([](Side& side) { return Steps(side).run(); }, 2e-6, 1);
}

TEST_F(StepOps, MedusaResidual) {
  const auto three_blocks = [](Side& side) {
    const Matrix states = side.poisoned(3 * 5, 576, DType::BF16);
    const Matrix product = side.random(5, 3 * 576, DType::BF16);
    const float* bias = side.random_vector(3 * 576);
    side.backend.run({MedusaResidual{side.random(5, 576, DType::BF16), product, bias, states}});
    side.backend.run({MedusaResidual{states, product, bias, states}});
    side.backend.run({MedusaResidual{states, side.random(5 * 5, 3 * 128, DType::BF16), bias, states, 5}});
    return side.values(states);
  };
  expect_like_cpu(three_blocks, tolerance_of(DType::BF16), 576);
}

}  // namespace
}  // namespace gorgon
