#include "coordinator/reply.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "coordinator/text/grammar/grammar.h"

namespace gorgon {
namespace {

struct StopMatch {
  size_t begin = std::string_view::npos;
  size_t end = 0;
};

// The earliest stop string, among those that end after the first `checked` bytes.
StopMatch find_stop(std::string_view text, size_t checked, const std::vector<std::string>& stops) {
  StopMatch earliest;
  for (const std::string& stop : stops) {
    const size_t begin = text.find(stop, checked < stop.size() ? 0 : checked - stop.size() + 1);
    if (begin < earliest.begin) earliest = {begin, begin + stop.size()};
  }
  return earliest;
}

void move_visible(std::string& held, std::vector<bool>& hidden, size_t count, std::string& text) {
  for (size_t at = 0; at < count; ++at) {
    if (!hidden[at]) text += held[at];
  }
  held.erase(0, count);
  hidden.erase(hidden.begin(), hidden.begin() + static_cast<std::ptrdiff_t>(count));
}

void parse_text(AnswerParser& parser, ChoiceUpdate& update) {
  parser.push(std::exchange(update.text, {}), update);
  if (!update.finish_reason) return;
  parser.finish(update);
  if (parser.has_calls() && update.finish_reason == FinishReason::Stop)
    update.finish_reason = FinishReason::ToolCalls;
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

// Likewise for tokens.
size_t find_open_stop(std::span<const TokenId> tokens, const IntLists& stops) {
  for (size_t begin = 0; begin < tokens.size(); ++begin) {
    const std::span tail = tokens.subspan(begin);
    const auto continues = [&](const auto& stop) {
      return std::ranges::mismatch(tail, stop).in1 == tail.end();
    };
    if (std::ranges::any_of(stops, continues)) return begin;
  }
  return tokens.size();
}

}  // namespace

Reply::Reply(std::shared_ptr<const PreparedRequest> prepared, const Tokenizer* tokenizer)
    : prepared_(std::move(prepared)), tokenizer_(tokenizer), open_choices_(prepared_->params.n) {
  Choice choice;
  if (tokenizer != nullptr) {
    choice.detokenizer.emplace(
        *tokenizer,
        std::span(prepared_->prompt).first(prepared_->continues_prompt ? prepared_->prompt.size() : 0));
  }
  if (!prepared_->shape.is_plain()) choice.parser.emplace(prepared_->shape);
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
    if (choice.parser) parse_text(*choice.parser, part);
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
  const SamplingParams& params = prepared_->params;
  std::vector<TokenId>& unread = choice.unread;
  for (size_t index = 0; index < update.token_ids.size(); ++index) {
    unread.push_back(update.token_ids[index]);
    const bool ends = update.finish_reason && index + 1 == update.token_ids.size();
    if (ends && !params.include_stop_str_in_output && update.finish_reason == FinishReason::Stop) {
      const int output_length = choice.length + static_cast<int>(unread.size());
      unread.resize(unread.size() - prepared_->ending_of(unread, output_length));
    }
    const size_t count = ends ? unread.size() : find_open_stop(unread, params.stop_token_sequences);
    if (!read_tokens(choice, count, update.text)) continue;
    update.token_ids.resize(index + 1);
    update.logprobs.resize(std::min(update.logprobs.size(), index + 1));
    return true;
  }
  if (!update.finish_reason) return false;
  move_visible(choice.held, choice.hidden, choice.held.size(), update.text);
  update.text += choice.detokenizer->finish();
  return false;
}

// True if they complete a stop string.
bool Reply::read_tokens(Choice& choice, size_t count, std::string& text) const {
  for (const TokenId token : std::span(choice.unread).first(count)) {
    const size_t checked = choice.held.size();
    hold_token(choice, token);
    if (release_text(choice, checked, text)) return true;
  }
  choice.unread.erase(choice.unread.begin(), choice.unread.begin() + static_cast<std::ptrdiff_t>(count));
  return false;
}

void Reply::hold_token(Choice& choice, TokenId token) const {
  ++choice.length;
  const std::string_view bytes = tokenizer_->token_bytes(token);
  const bool is_shown = !tokenizer_->is_special(token) || !prepared_->params.skip_special_tokens ||
                        ((prepared_->grammar || choice.parser) && grammar::is_marker(bytes));
  choice.held += choice.detokenizer->push(token, SkipSpecial{!is_shown});
  choice.hidden.resize(choice.held.size(), false);
  const auto names_it = [&](const std::string& stop) { return stop.find(bytes) != std::string::npos; };
  if (is_shown || std::ranges::none_of(prepared_->params.stop, names_it)) return;
  choice.held += bytes;
  choice.hidden.resize(choice.held.size(), true);
}

// Moves to `text` what is sure to lie before any stop string. True if one is complete.
bool Reply::release_text(Choice& choice, size_t checked, std::string& text) const {
  const SamplingParams& params = prepared_->params;
  const StopMatch stop =
      choice.length > params.min_tokens ? find_stop(choice.held, checked, params.stop) : StopMatch();
  const bool stops = stop.begin != std::string::npos;
  move_visible(choice.held, choice.hidden, stops ? stop.begin : find_open_stop(choice.held, params.stop),
               text);
  if (stops && params.include_stop_str_in_output) text.append(choice.held, 0, stop.end - stop.begin);
  return stops;
}

void Reply::stamp(Update& update) {
  update.usage = usage_;
  if (std::exchange(first_, false)) update.prompt_token_ids = prepared_->prompt;
}

}  // namespace gorgon
