#include "coordinator/scheduler/sequence.h"

#include <tuple>
#include <utility>

namespace gorgon {

Sequence::Sequence(Group& owner, int choice, std::vector<TokenId> known_tokens, PagePool& pool)
    : group(owner), prepared(*owner.prepared), index(choice), tokens(std::move(known_tokens)), pages(pool) {}

int Sequence::first_sampled() const { return length() - 1 - group.unscored; }

bool Sequence::is_runnable() const {
  if (next_tokens) return false;
  if (draws_in_flight == 0) return true;
  return !prepared.uses_beams() && drafts_left == 0 &&
         output_length() + draws_in_flight < prepared.max_tokens;
}

Admission Sequence::admission() const {
  Admission admission{.slot = slot.value(),
                      .sampler = prepared.sampler,
                      .tokens = tokens,
                      .cached = kv_length,
                      .logit_bias = prepared.params.logit_bias,
                      .end_tokens = prepared.end_tokens,
                      .bad_words = prepared.bad_words};
  const std::vector<TokenId>& drafts = prepared.params.draft_token_ids;
  admission.tokens.insert(admission.tokens.end(), drafts.end() - drafts_left, drafts.end());
  admission.sampler.choice_index = index;
  if (group.unscored == 0) admission.sampler.prompt_logprobs = kNoLogprobs;
  return admission;
}

bool ByPriority::operator()(const Sequence* left, const Sequence* right) const {
  return std::tie(left->group.id, left->index) < std::tie(right->group.id, right->index);
}

}  // namespace gorgon
