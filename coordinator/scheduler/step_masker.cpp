#include "coordinator/scheduler/step_masker.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/grammar/compiler.h"

namespace gorgon {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr double kShortestStep = 1e-3;
constexpr double kLongestStep = 50e-3;  // Longer ones hold prompts, and say little about the next.
constexpr double kLeastPatience = 5e-3;

MaskMaker::Walk next_walk(const Sequence& sequence) {
  const int known = std::max(std::exchange(sequence.guidance->walked_length, sequence.output_length()), 0);
  const auto first = sequence.tokens.begin() + sequence.prepared.prompt_length() + known;
  return {sequence.guidance, {.new_tokens = {first, sequence.tokens.end()}}};
}

// The rows that a segment draws from, after the first.
int drafts_in(const PlannedSegment& planned) {
  return planned.segment.sampled_rows - planned.prompt_scores - 1;
}

std::vector<DraftNode> draft_of(const Sequence& sequence, const PlannedSegment& planned) {
  std::vector<DraftNode> draft;
  if (planned.segment.kind == SegmentKind::Tree) draft = sequence.draft;
  for (const TokenId token : sequence.given_drafts)
    draft.push_back({token, static_cast<int32_t>(draft.size())});
  draft.resize(std::min<size_t>(draft.size(), drafts_in(planned)));
  return draft;
}

// The device takes all of a chain, so the host must refuse the given drafts from the first without a mask on.
int count_maskless(const Sequence& sequence, const PlannedSegment& planned, const TreeMasks& tree) {
  const auto masked =
      static_cast<int>(std::ranges::find(tree.node_masks, kUnreachable) - tree.node_masks.begin()) - 1;
  return masked < drafts_in(planned) ? std::max(sequence.drafts_left() - masked, 0) : 0;
}

// Whether a mask with one token tells all that the step would. Without overlap, the step has run by then.
bool may_skip_to_end(const Sequence& sequence, const StepLimits& limits) {
  const PreparedRequest& prepared = sequence.prepared;
  // The other choices are forked at the first token.
  return limits.steps_in_flight > 1 && limits.node_chances.size() > 1 && prepared.speculate &&
         !prepared.params.logprobs && !prepared.has_bans() &&
         sequence.output_length() >= std::max(prepared.params.min_tokens, 1);
}

}  // namespace

StepMasks StepMasker::masks_for(const std::vector<PlannedSegment>& segments, Roster& roster) {
  const auto guided = [&](const PlannedSegment& planned) {
    Sequence* sequence = roster.holder(planned.lease);
    return sequence != nullptr && sequence->prepared.grammar && planned.draws() ? sequence : nullptr;
  };
  // Without overlap, the forward pass is over, and drafts must earn their masks' time.
  const double step = std::clamp(step_seconds_, kShortestStep, kLongestStep);
  const Seconds for_drafts(step / (limits_.steps_in_flight > 1 ? 2 : 4));
  const double patience = std::max(step, kLeastPatience);
  const auto after = [now = std::chrono::steady_clock::now()](Seconds wait) {
    return now + std::chrono::duration_cast<std::chrono::nanoseconds>(wait);
  };

  std::vector<MaskMaker::Walk> walks;
  for (const PlannedSegment& planned : segments) {
    Sequence* sequence = guided(planned);
    if (sequence == nullptr) continue;
    const PreparedRequest& prepared = sequence->prepared;
    if (!sequence->guidance) {
      sequence->guidance =
          std::make_shared<Guidance>(Guide(prepared.grammar->grammar(), *prepared.tokenizer,
                                           prepared.end_tokens, prepared.usual_end, limits_.vocab_size));
    }
    const Guidance& guidance = *sequence->guidance;
    if (guidance.walking || (guidance.slow && guidance.walked_length == sequence->output_length())) continue;
    WalkOrder& order = walks.emplace_back(next_walk(*sequence)).order;
    order.draft = draft_of(*sequence, planned);
    order.is_chain = planned.segment.kind == SegmentKind::Chain;
    order.finds_forced = sequence->draft_nodes > 1;
    order.finds_rest = !order.is_chain && may_skip_to_end(*sequence, limits_);
    // A prompt's step is longer than the last one suggests.
    order.deadline = after(order.is_chain ? Seconds(patience / 2) : for_drafts);
  }
  maker_.walk(std::move(walks), for_drafts + Seconds(patience));

  MaskList masks(limits_.vocab_size);
  for (const PlannedSegment& planned : segments) {
    Sequence* sequence = guided(planned);
    Guidance* guidance = sequence != nullptr ? sequence->guidance.get() : nullptr;
    const bool is_late = guidance != nullptr && guidance->walking;
    if (is_late) {
      guidance->slow = true;
      roster.unseat(*sequence);  // Which drops this step's result.
    }
    if (guidance == nullptr || is_late || !guidance->guide.masks().failure.empty()) {
      masks.add_unmasked(planned.segment.sampled_rows);
      continue;
    }
    const TreeMasks& tree = guidance->guide.masks();
    guidance->slow = tree.root_seconds > patience;
    sequence->maskless_drafts = count_maskless(*sequence, planned, tree);
    masks.add_unmasked(planned.prompt_scores);
    masks.add_tree(tree, planned.segment.sampled_rows - planned.prompt_scores, planned.segment.slot);
  }
  return std::move(masks).take();
}

void StepMasker::follow(Sequence& sequence, std::vector<DraftNode> draft) {
  sequence.draft = std::move(draft);
  if (sequence.guidance->slow) maker_.walk_aside(next_walk(sequence));
}

void StepMasker::observe_step(double seconds) { step_seconds_ = seconds; }

void fork_guidance(Sequence& child, const Sequence& parent) {
  if (!parent.guidance) return;
  child.guidance = std::make_shared<Guidance>(parent.guidance->guide);
  child.guidance->walked_length = parent.guidance->walked_length;
}

std::span<const TokenId> forced_rest(const Sequence& sequence) {
  if (!sequence.guidance || sequence.guidance->walking) return {};
  return sequence.guidance->guide.masks().forced_rest;
}

std::optional<RequestError> grammar_failure(const Sequence& sequence) {
  if (!sequence.guidance || sequence.guidance->walking) return std::nullopt;
  const std::string& failure = sequence.guidance->guide.masks().failure;
  if (failure.empty()) return std::nullopt;
  return RequestError(ErrorCode::InvalidArgument,
                      "the grammar cannot be followed to the next token: " + failure);
}

}  // namespace gorgon
