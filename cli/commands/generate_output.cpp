#include "cli/commands/generate_output.h"

#include <algorithm>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"

namespace gorgon {
namespace {

using nlohmann::json;

struct Speed {
  int64_t tokens = 0;
  int64_t steps = 0;
  double tokens_per_step = 0;  // For each choice, or n choices would pass for speculation.
};

Speed speed_of(std::span<const Update> results) {
  Speed speed;
  size_t longest_choices = 0;
  for (const Update& result : results) {
    speed.tokens += result.usage.completion_tokens;
    speed.steps += result.usage.steps;
    size_t longest = 0;
    for (const ChoiceUpdate& choice : result.choices) longest = std::max(longest, choice.token_ids.size());
    longest_choices += longest;
  }
  if (speed.steps > 0)
    speed.tokens_per_step = static_cast<double>(longest_choices) / static_cast<double>(speed.steps);
  return speed;
}

json scores_json(const std::vector<TokenScore>& scores) {
  json list = json::array();
  for (const TokenScore& score : scores) {
    json top = json::array();
    for (const TokenLogprob& other : score.top)
      top.push_back({{"token_id", other.token}, {"logprob", other.logprob}});
    list.push_back({{"logprob", score.logprob}, {"top", std::move(top)}});
  }
  return list;
}

json calls_json(const std::vector<ToolCall>& calls) {
  json list;
  for (const ToolCall& call : calls)
    list.push_back({{"id", call.id}, {"name", call.name}, {"arguments", call.arguments}});
  return list;
}

json choice_json(const ChoiceUpdate& choice) {
  json entry;
  entry["index"] = choice.index;
  entry["text"] = choice.text;
  if (!choice.reasoning.empty()) entry["reasoning"] = choice.reasoning;
  if (!choice.tool_calls.empty()) entry["tool_calls"] = calls_json(choice.tool_calls);
  entry["token_ids"] = choice.token_ids;
  if (choice.finish_reason) entry["finish_reason"] = finish_reason_name(*choice.finish_reason);
  if (!choice.logprobs.empty()) entry["logprobs"] = scores_json(choice.logprobs);
  if (choice.cumulative_logprob) entry["cumulative_logprob"] = *choice.cumulative_logprob;
  if (choice.beam_score) entry["beam_score"] = *choice.beam_score;
  return entry;
}

json result_json(const Update& result) {
  json entry;
  if (result.error) {
    entry["error"] = result.error->what();
    return entry;
  }
  entry["prompt_token_ids"] = result.prompt_token_ids;
  if (!result.prompt_logprobs.empty()) entry["prompt_logprobs"] = scores_json(result.prompt_logprobs);
  for (const ChoiceUpdate& choice : result.choices) entry["choices"].push_back(choice_json(choice));
  json& usage = entry["usage"];
  usage["prompt_tokens"] = result.usage.prompt_tokens;
  usage["cached_tokens"] = result.usage.cached_tokens;
  usage["completion_tokens"] = result.usage.completion_tokens;
  usage["steps"] = result.usage.steps;
  usage["accepted_draft_tokens"] = result.usage.accepted_draft_tokens;
  return entry;
}

}  // namespace

std::string Transcript::advance(std::span<const Update> results) {
  std::string text;
  while (prompt_ < prompts_) {
    const Update& result = results[prompt_];
    const auto choice = std::ranges::find(result.choices, choice_, &ChoiceUpdate::index);
    const bool exists = choice != result.choices.end();
    if (exists) {
      if (!std::exchange(begun_, true)) text += heading();
      if (has_text_) {
        text += choice->text.substr(std::exchange(shown_, choice->text.size()));
      } else {
        for (; shown_ < choice->token_ids.size(); ++shown_) {
          text += fmt::format("{}{}", shown_ > 0 ? " " : "", choice->token_ids[shown_]);
        }
      }
    }
    if (!result.last && !(exists && choice->finish_reason)) break;
    for (const ToolCall& call : exists ? choice->tool_calls : std::vector<ToolCall>())
      text += fmt::format("{}{}({})", shown_++ > 0 ? "\n" : "", call.name, call.arguments);
    if (std::exchange(begun_, false)) text += '\n';
    shown_ = 0;
    if (++choice_ >= choices_ || result.choices.empty()) {
      choice_ = 0;
      ++prompt_;
    }
  }
  return text;
}

std::string Transcript::heading() const {
  if (choices_ > 1) return fmt::format("[prompt {}, choice {}]\n", prompt_ + 1, choice_ + 1);
  return prompts_ > 1 ? fmt::format("[prompt {}]\n", prompt_ + 1) : "";
}

std::string speed_summary(std::span<const Update> results, double seconds) {
  const Speed speed = speed_of(results);
  return fmt::format("{} tokens in {} steps and {:.2f} s: {:.2f} tokens per step, {:.1f} tokens per second",
                     speed.tokens, speed.steps, seconds, speed.tokens_per_step,
                     static_cast<double>(speed.tokens) / seconds);
}

std::string results_json(std::span<const Update> results, double seconds) {
  const Speed speed = speed_of(results);
  json report;
  for (const Update& result : results) report["results"].push_back(result_json(result));
  report["seconds"] = seconds;
  report["tokens_per_step"] = speed.tokens_per_step;
  report["tokens_per_second"] = static_cast<double>(speed.tokens) / seconds;
  return dump_json(report) + "\n";
}

}  // namespace gorgon
