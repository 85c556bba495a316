#include "coordinator/reply.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace gorgon {
namespace {

// Where the earliest stop string begins, among those that end after the first `checked` bytes.
size_t find_stop(std::string_view text, size_t checked, const std::vector<std::string>& stops) {
  size_t earliest = std::string_view::npos;
  for (const std::string& stop : stops) {
    earliest = std::min(earliest, text.find(stop, checked < stop.size() ? 0 : checked - stop.size() + 1));
  }
  return earliest;
}

// Where the longest end of the text begins that a stop string could continue.
size_t find_open_stop(std::string_view text, const std::vector<std::string>& stops) {
  for (size_t begin = 0; begin < text.size(); ++begin) {
    const std::string_view tail = text.substr(begin);
    if (std::ranges::any_of(stops, [&](const std::string& stop) { return stop.starts_with(tail); }))
      return begin;
  }
  return text.size();
}

}  // namespace

Reply::Reply(std::shared_ptr<const PreparedRequest> prepared, const Tokenizer* tokenizer)
    : prepared_(std::move(prepared)), open_choices_(prepared_->params.n) {
  Choice choice;
  if (tokenizer != nullptr) {
    choice.detokenizer.emplace(
        *tokenizer,
        std::span(prepared_->prompt).first(prepared_->continues_prompt ? prepared_->prompt.size() : 0));
  }
  choices_.assign(open_choices_, choice);
  usage_.prompt_tokens = prepared_->prompt_length();
}

Update Reply::finish(Update update, std::span<const int> failed_choices, std::vector<int>& stopped) {
  // The scheduler runs on until it hears of a stop string.
  std::erase_if(update.choices, [&](const ChoiceUpdate& part) { return choices_[part.index].ended; });
  std::ranges::sort(update.choices, {}, &ChoiceUpdate::index);
  int completion_tokens = usage_.completion_tokens;
  for (ChoiceUpdate& part : update.choices) {
    Choice& choice = choices_[part.index];
    if (add_text(choice, part)) {
      part.finish_reason = FinishReason::Stop;
      stopped.push_back(part.index);
    }
    completion_tokens += static_cast<int>(part.token_ids.size());
    for (const TokenScore& score : part.logprobs) choice.logprob += score.raw_logprob;
    if (!part.finish_reason) continue;
    if (prepared_->params.logprobs && !part.cumulative_logprob) part.cumulative_logprob = choice.logprob;
    choice.ended = true;
    --open_choices_;
  }
  const auto was_stopped = [&](int index) { return choices_[index].ended; };
  if (!failed_choices.empty() && std::ranges::all_of(failed_choices, was_stopped)) update.error.reset();
  update.last = open_choices_ == 0 || update.error;

  usage_ = update.usage;
  usage_.completion_tokens = completion_tokens;
  usage_.accepted_draft_tokens = std::min(usage_.accepted_draft_tokens, completion_tokens);
  stamp(update);
  return update;
}

Update Reply::abort(const RequestError& error) {
  Update update;
  update.last = true;
  update.error = error;
  stamp(update);
  return update;
}

// True if a stop string ends the choice. The tokens after the one that completed it are dropped.
bool Reply::add_text(Choice& choice, ChoiceUpdate& update) const {
  if (!choice.detokenizer) return false;
  const size_t with_text = update.token_ids.size() - (update.finish_reason == FinishReason::Stop ? 1 : 0);
  for (size_t index = 0; index < with_text; ++index) {
    ++choice.length;
    if (!release_text(choice, choice.detokenizer->push(update.token_ids[index]), update.text)) continue;
    update.token_ids.resize(index + 1);
    update.logprobs.resize(std::min(update.logprobs.size(), index + 1));
    return true;
  }
  if (update.finish_reason) update.text += choice.held + choice.detokenizer->finish();
  return false;
}

// Moves to `text` what is sure to lie before any stop string. True if one is complete.
bool Reply::release_text(Choice& choice, const std::string& piece, std::string& text) const {
  const std::vector<std::string>& stops = prepared_->params.stop;
  const size_t checked = choice.held.size();
  choice.held += piece;
  const size_t stop = choice.length > prepared_->params.min_tokens ? find_stop(choice.held, checked, stops)
                                                                   : std::string::npos;
  const size_t safe = stop != std::string::npos ? stop : find_open_stop(choice.held, stops);
  text.append(choice.held, 0, safe);
  choice.held.erase(0, safe);
  return stop != std::string::npos;
}

void Reply::stamp(Update& update) {
  update.usage = usage_;
  if (std::exchange(first_, false)) update.prompt_token_ids = prepared_->prompt;
}

}  // namespace gorgon
