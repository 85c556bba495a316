#include <gtest/gtest.h>

#include "tests/exactness/rig.h"
#include "tests/harness/dice.h"

namespace gorgon {
namespace {

constexpr int kContext = 256;
constexpr int kVocab = 150;

Request looking_back(Dice& dice) {
  Request request = request_for(dice.tokens(dice.between(1, 30), kVocab), 200, dice.pick({0.0F, 1.0F}));
  SamplingParams& params = request.sampling;
  params.seed = dice.between(0, 99);
  params.ignore_eos = true;
  params.logprobs = 2;
  params.normalize_logprobs = true;
  params.repetition_penalty = dice.pick({1.0F, 1.3F});
  params.frequency_penalty = dice.pick({0.0F, 0.1F});
  params.penalize_prompt = dice.one_in(2);
  params.no_repeat_ngram_size = dice.pick({0, 1, 2, 3, 5});
  if (params.no_repeat_ngram_size == 1) params.max_tokens = kVocab - 40;
  if (dice.one_in(2)) {
    params.top_p_decay = 0.99F;
    params.top_p_reset_id = dice.between(0, kVocab - 1);
  }
  return request;
}

// A window that no sequence outgrows changes nothing, except that the slots have an index.
TEST(OutputIndex, GivesWhatReadingTheWholeHistoryGives) {
  RigOptions options = drafting_with(DrafterKind::Ngram, kVocab);
  options.worker.max_seq_len = kContext;
  options.worker.max_draft_len = 7;
  options.worker.max_batch_size = 3;
  Rig plain(options);
  options.worker.attention_window = kContext - 1;
  options.worker.kv_cache_tokens = kContext + 100;  // So few that sequences are preempted.
  Rig indexed(options);

  Dice dice(first_seed());
  std::vector<std::pair<RequestId, Request>> requests;
  for (int count = 0; count < 24; ++count) {
    const Request request = looking_back(dice);
    requests.emplace_back(indexed.stepper().submit(request), request);
  }
  indexed.stepper().finish();
  EXPECT_GT(indexed.stats().preemptions, 0);
  for (const auto& [id, request] : requests)
    expect_same_answer(indexed.stepper().answer(id), plain.complete(request));
}

}  // namespace
}  // namespace gorgon
