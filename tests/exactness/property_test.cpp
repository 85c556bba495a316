#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "tests/exactness/random_options.h"
#include "tests/exactness/rig.h"

namespace gorgon {
namespace {

constexpr int kContext = 96;
constexpr int kRequestsPerRig = 24;

IntLists random_medusa_choices(Dice& dice, int heads, int vocab_size, int most_drafts = 63) {
  std::set<std::vector<int>> paths;
  const int count = std::min(dice.pick({1, 5, 20, 63}), most_drafts);
  for (int tries = 0; tries < 500 && std::ssize(paths) < count; ++tries) {
    const int parent = dice.between(-1, static_cast<int>(paths.size()) - 1);
    std::vector<int> path =
        parent < 0 || dice.one_in(4) ? std::vector<int>() : *std::next(paths.begin(), parent);
    path.push_back(dice.between(0, std::min(vocab_size, 10) - 1));
    if (std::ssize(path) <= heads) paths.insert(path);
  }
  return {paths.begin(), paths.end()};
}

// Neither changes an answer.
void draw_tree(SamplingParams& params, Dice& dice, const StepLimits& limits) {
  const int heads = limits.tree_choice.reach.heads;
  const int drafts = static_cast<int>(limits.node_chances.size()) - 1;
  if (heads == 0) return;
  if (dice.one_in(3)) params.medusa_choices = random_medusa_choices(dice, heads, limits.vocab_size, drafts);
  if (dice.one_in(4)) params.medusa_heads_top_k = dice.tokens(dice.between(1, heads), 5);
}

void draw_window(SamplingParams& params, Dice& dice, int widest) {
  if (!dice.one_in(4)) return;
  params.attention_window = dice.between(16, widest > 0 ? widest : 50);
  params.sink_tokens = dice.one_in(2) ? 0 : dice.between(0, params.attention_window - 16);
}

IntLists draw_sequences(Dice& dice, int vocab_size) {
  IntLists sequences(dice.one_in(4) ? vocab_size : 0);
  for (auto& sequence : sequences) sequence = dice.tokens(dice.between(2, 3), vocab_size);
  return sequences;
}

void draw_output_options(SamplingParams& params, Dice& dice, int vocab_size) {
  params.ignore_eos = !dice.one_in(3);
  if (dice.one_in(2)) params.logprobs = dice.between(0, 5);
  if (dice.one_in(5)) params.prompt_logprobs = dice.between(0, 3);
  params.bad_token_sequences = draw_sequences(dice, vocab_size);
  if (params.num_beams > 1) {
    params.n = dice.between(1, params.num_beams);
    params.length_penalty = dice.real(-1, 2);
    params.beam_diversity_rate = dice.pick({0.0F, 0.3F});
    params.early_stopping =
        dice.pick({EarlyStopping::Always, EarlyStopping::Heuristic, EarlyStopping::Never});
    return;
  }
  params.stop_token_sequences = draw_sequences(dice, vocab_size);
  params.normalize_logprobs = params.logprobs && dice.one_in(3);
  if (dice.one_in(5)) params.n = dice.between(2, 4);
  for (int stops = dice.one_in(4) ? 4 : 0; stops > 0; --stops)
    params.stop.push_back(draw_phrase(dice, dice.between(1, 3), vocab_size));
}

// The start of the true answer, then noise.
void add_drafts(Request& request, const Update& undrafted, Dice& dice, int vocab_size) {
  SamplingParams& params = request.sampling;
  params.draft_token_ids = undrafted.choices.at(0).token_ids;
  params.draft_token_ids.resize(dice.between(0, static_cast<int>(params.draft_token_ids.size())));
  for (const TokenId token : dice.tokens(dice.between(1, 3), vocab_size))
    params.draft_token_ids.push_back(token);
  if (dice.one_in(2)) return;
  params.draft_logits.resize(params.draft_token_ids.size() * vocab_size);
  for (float& logit : params.draft_logits) logit = dice.real(-1, 1);
  if (dice.one_in(3)) params.draft_acceptance_threshold = dice.real(0.1F, 1);
}

// Over the few bytes that the vocabulary has. Some force runs of tokens, and some can end at once.
void draw_grammar(SamplingParams& params, Dice& dice) {
  params.ignore_eos = false;
  params.structured_outputs = {dice.pick({
      R"({"regex": "[\\x03-\\x27]{5,30}"})",
      R"({"regex": "(\\x03\\x04\\x05\\x06\\x03\\x05|[\\x04-\\x20]+\\x06\\x06\\x03\\x04){2,6}"})",
      R"({"regex": "\\x05\\x03\\x06\\x04\\x04\\x03\\x05\\x06\\x06\\x03\\x04\\x05[\\x03-\\x06]{3,20}"})",
      R"({"choice": ["", "\u0003\u0004\u0004\u0005\u0006\u0003\u0003", "\u0003\u0005\u0005\u0005\u0004", "\u0006"]})",
      R"({"grammar": "root ::= pair pair+\npair ::= [\\x03] pair* [\\x04] [\\x05] [\\x03] | [\\x06-\\x27]"})",
      R"({"regex": "[\\x03-\\x27]{2,6}\\x04\\x06\\x05"})",
  })};
  if (dice.one_in(2)) return;
  // Only such a request ends without a step, and few others are like it by chance.
  params.logit_bias.clear();
  params.bad_words.clear();
  params.bad_token_sequences.clear();
  params.no_repeat_ngram_size = 0;
  params.logprobs.reset();
  params.normalize_logprobs = false;
}

struct Case {
  Request request;
  Update expected;
};

Case random_case(Rig& plain, const std::vector<TokenId>& common, Dice& dice, int vocab_size) {
  std::vector<TokenId> prompt = dice.tokens(dice.between(1, dice.pick({20, kContext - 1})), vocab_size);
  if (dice.one_in(2))
    std::copy_n(common.begin(), dice.between(1, static_cast<int>(prompt.size())), prompt.begin());
  Request request = request_for(prompt, dice.between(1, 40));
  SamplingParams& params = request.sampling;
  if (dice.one_in(8)) params.num_beams = dice.between(2, 4);
  draw_sampling_options(params, dice, vocab_size);
  draw_output_options(params, dice, vocab_size);
  draw_window(params, dice, plain.limits().window.size);
  const bool constrained = dice.one_in(3);
  if (constrained) draw_grammar(params, dice);
  params.min_tokens = std::min(params.min_tokens, kContext - static_cast<int>(prompt.size()));
  request.speculate = !dice.one_in(8);

  Update expected = plain.complete(request);
  if (params.n == 1 && params.num_beams == 1 && !constrained && dice.one_in(5)) {
    add_drafts(request, expected, dice, vocab_size);
    Update drafted = plain.complete(request);
    // Drafts that are verified by matching change nothing but the count of accepted ones.
    expected.usage.accepted_draft_tokens = drafted.usage.accepted_draft_tokens;
    if (!params.draft_logits.empty()) expected = std::move(drafted);
  }
  return {std::move(request), std::move(expected)};
}

RigOptions random_model(Dice& dice) {
  RigOptions options;
  options.vocab_size = dice.pick({7, 40, 40});
  options.engine.end_tokens = {1, 2};
  options.engine.prefix_cache = false;
  options.worker.max_seq_len = kContext;
  if (dice.one_in(3)) {
    options.worker.sink_tokens = dice.pick({0, 4, 18});
    options.worker.attention_window = options.worker.sink_tokens + dice.between(16, 30);
  }
  return options;
}

void add_load(RigOptions& options, Dice& dice) {
  options.engine.prefix_cache = !dice.one_in(4);
  options.engine.fixed_tree = !dice.one_in(4);
  options.worker.max_batch_size = dice.pick({1, 3, 8, 16});
  options.worker.max_step_rows = dice.pick({64, 100, 256});
  options.worker.kv_cache_tokens = dice.pick({kContext, 2 * kContext, 20 * kContext});
  options.worker.steps_in_flight = dice.between(1, 2);
  options.worker.medusa_heads = dice.between(1, kMaxDraftDepth);
  options.worker.own_head_projections = dice.one_in(2);
  options.worker.medusa_choices =
      fmt::format("{}", random_medusa_choices(dice, options.worker.medusa_heads, options.vocab_size));
  options.worker.lookahead = dice.pick<LookaheadShape>({{5, 5, 5}, {8, 2, 30}, {2, 8, 1}, {3, 3, 4}});
}

struct Drafting {
  const char* name;
  std::vector<DrafterKind> drafters;
  bool replays = false;
  RigModel model = RigModel::Llama;
  Quantize quantize = Quantize::None;
};

class Property : public testing::TestWithParam<Drafting> {
 protected:
  void run_one_rig(uint64_t seed) {
    Dice dice(seed);
    RigOptions options = random_model(dice);
    options.model = GetParam().model;
    options.worker.quantize = GetParam().quantize;
    options.worker.int4_in_fp8 = true;
    Rig plain(options);
    const std::vector<TokenId> common = dice.tokens(kContext, options.vocab_size);
    std::vector<Case> cases;
    while (cases.size() < kRequestsPerRig) {
      const Case& added = cases.emplace_back(random_case(plain, common, dice, options.vocab_size));
      if (!GetParam().replays) continue;
      for (const ChoiceUpdate& choice : added.expected.choices)
        options.scripts.push_back(whole_sequence(added.request, choice));
    }

    add_load(options, dice);
    options.worker.drafters = GetParam().drafters;
    if (std::ranges::count(options.worker.drafters, DrafterKind::Medusa) == 0)
      options.worker.medusa_choices.clear();
    Rig loaded(options);
    std::vector<RequestId> ids;
    for (Case& one : cases) {
      draw_tree(one.request.sampling, dice, loaded.limits());
      ids.push_back(loaded.stepper().submit(one.request));
      for (int steps = dice.pick({0, 0, 0, 1, 5}); steps > 0; --steps) loaded.stepper().step();
    }
    loaded.stepper().finish();
    for (size_t index = 0; index < cases.size(); ++index) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", request " << index);
      const Update& answer = loaded.stepper().answer(ids[index]);
      expect_same_answer(answer, cases[index].expected);
      cached_tokens_ += answer.usage.cached_tokens;
      const SamplingParams& params = cases[index].request.sampling;
      if (!params.structured_outputs.empty() && params.n == 1 && params.num_beams == 1 && !answer.error)
        constrained_drafts_ += answer.usage.completion_tokens - answer.usage.steps;
    }
    // Once more, now that its pages may be cached.
    const Update again = loaded.complete(cases.back().request);
    expect_same_answer(again, cases.back().expected);
    cached_tokens_ += again.usage.cached_tokens;
    preemptions_ += loaded.stats().preemptions;
    accepted_tokens_ += loaded.stats().speculation.accepted_tokens;
  }

  int64_t cached_tokens_ = 0;
  int64_t preemptions_ = 0;
  int64_t constrained_drafts_ = 0;
  int64_t accepted_tokens_ = 0;
};

TEST_P(Property, EveryAnswerEqualsPlainDecodingAlone) {
  if (GetParam().replays && tests_on_gpu()) GTEST_SKIP() << "The replaying drafter reads host memory";
  const uint64_t first = first_seed() + std::string_view(GetParam().name).size() * 20;
  for (uint64_t seed = first; seed < first + 10 && !HasFailure(); ++seed) run_one_rig(seed);
  EXPECT_GT(cached_tokens_, 0);
  EXPECT_GT(preemptions_, 0);
  EXPECT_GT(accepted_tokens_, 100);
  EXPECT_GT(constrained_drafts_, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Drafters, Property,
    testing::Values(Drafting{"Medusa", {DrafterKind::Medusa}}, Drafting{"Ngram", {DrafterKind::Ngram}},
                    Drafting{"MedusaAndNgram", {DrafterKind::Medusa, DrafterKind::Ngram}},
                    Drafting{"Eagle3", {DrafterKind::Eagle3}},
                    Drafting{"Eagle3AndNgram", {DrafterKind::Eagle3, DrafterKind::Ngram}},
                    Drafting{"Recurrent", {DrafterKind::Recurrent}},
                    Drafting{"RecurrentAndNgram", {DrafterKind::Recurrent, DrafterKind::Ngram}},
                    Drafting{"DFlash", {DrafterKind::DFlash}}, Drafting{"Model", {DrafterKind::Model}},
                    Drafting{"Lookahead", {DrafterKind::Lookahead}},
                    Drafting{"LookaheadAndNgram", {DrafterKind::Lookahead, DrafterKind::Ngram}},
                    Drafting{"Replaying", {}, true}),
    [](const auto& test) { return test.param.name; });

INSTANTIATE_TEST_SUITE_P(
    Families, Property,
    testing::Values(
        Drafting{
            "Gemma2WithMedusaAndNgram", {DrafterKind::Medusa, DrafterKind::Ngram}, false, RigModel::Gemma2},
        Drafting{"Gemma2WithModel", {DrafterKind::Model}, false, RigModel::Gemma2},
        Drafting{"Gemma2WithEagle3", {DrafterKind::Eagle3}, false, RigModel::Gemma2},
        Drafting{"Gemma2Replaying", {}, true, RigModel::Gemma2},
        Drafting{"Glm4WithMedusaAndNgram", {DrafterKind::Medusa, DrafterKind::Ngram}, false, RigModel::Glm4},
        Drafting{"Glm4Replaying", {}, true, RigModel::Glm4},
        Drafting{"Int4WithMedusa", {DrafterKind::Medusa}, false, RigModel::Llama, Quantize::Int4},
        Drafting{"Int4WithModel", {DrafterKind::Model}, false, RigModel::Llama, Quantize::Int4}),
    [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace gorgon
