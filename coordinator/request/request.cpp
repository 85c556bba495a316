#include "coordinator/request/request.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace gorgon {
namespace {

template <class Item>
void extend(std::vector<Item>& whole, std::vector<Item>& later) {
  whole.insert(whole.end(), std::make_move_iterator(later.begin()), std::make_move_iterator(later.end()));
}

void append_choice(ChoiceUpdate& whole, ChoiceUpdate& later) {
  whole.text += later.text;
  whole.reasoning += later.reasoning;
  for (ToolCall& piece : later.tool_calls) {
    if (!whole.tool_calls.empty() && whole.tool_calls.back().index == piece.index) {
      whole.tool_calls.back().arguments += piece.arguments;
    } else {
      whole.tool_calls.push_back(std::move(piece));
    }
  }
  extend(whole.token_ids, later.token_ids);
  extend(whole.logprobs, later.logprobs);
  whole.finish_reason = later.finish_reason;
  whole.cumulative_logprob = later.cumulative_logprob;
  whole.beam_score = later.beam_score;
}

}  // namespace

void append(Update& whole, Update later) {
  extend(whole.prompt_token_ids, later.prompt_token_ids);
  extend(whole.prompt_logprobs, later.prompt_logprobs);
  for (ChoiceUpdate& choice : later.choices) {
    const auto place = std::ranges::lower_bound(whole.choices, choice.index, {}, &ChoiceUpdate::index);
    if (place != whole.choices.end() && place->index == choice.index) {
      append_choice(*place, choice);
    } else {
      whole.choices.insert(place, std::move(choice));
    }
  }
  whole.usage = later.usage;
  whole.last = later.last;
  whole.error = std::move(later.error);
}

}  // namespace gorgon
