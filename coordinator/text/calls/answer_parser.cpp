#include "coordinator/text/calls/answer_parser.h"

#include <nlohmann/json.hpp>
#include <utility>

namespace gorgon {
namespace {

constexpr size_t kMaxNameBytes = 256;
constexpr std::string_view kHermesClose = "</tool_call>";

bool is_space(char letter) { return letter == ' ' || letter == '\n' || letter == '\t' || letter == '\r'; }

std::optional<std::string> json_string(const std::string& text) {
  if (!text.starts_with('"')) return std::nullopt;
  const nlohmann::json value = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_string() ? std::optional(value.get<std::string>()) : std::nullopt;
}

bool holds_arguments(const std::optional<std::string>& key) {
  return key == "arguments" || key == "parameters";
}

}  // namespace

AnswerParser::AnswerParser(const AnswerShape& shape)
    : shape_(&shape),
      place_(shape.reasoning == Reasoning::Open       ? Place::Reasoning
             : shape.reasoning == Reasoning::Optional ? Place::Start
                                                      : Place::Text) {}

void AnswerParser::push(std::string_view text, ChoiceUpdate& update) {
  for (const char letter : text) take(letter, update);
}

void AnswerParser::finish(ChoiceUpdate& update) {
  if (place_ == Place::Reasoning) {
    update.reasoning += held_;
  } else if (place_ != Place::AfterCall && !(place_ == Place::Call && scan_.announced)) {
    update.text += held_;
  }
  held_.clear();
}

void AnswerParser::take(char letter, ChoiceUpdate& update) {
  switch (place_) {
    case Place::Start:
      return at_start(letter, update);
    case Place::Reasoning:
      return in_reasoning(letter, update);
    case Place::AfterReasoning:
      if (letter == '\n') return;
      place_ = Place::Text;
      return in_text(letter, update);
    case Place::Text:
      return in_text(letter, update);
    case Place::BeforeCall:
    case Place::AfterCall:
      return around_calls(letter, update);
    case Place::Name:
      return in_name(letter, update);
    case Place::Call:
      return in_call(letter, update);
  }
}

// Holds white space, and what may begin the marker. True once that is complete; it is then still held.
bool AnswerParser::hold_until(std::string_view marker, char letter, std::string& released) {
  held_ += letter;
  const std::string_view tag = std::string_view(held_).substr(tag_start_);
  if (marker.starts_with(tag)) return tag == marker;
  if (tag.size() == 1 && is_space(letter)) {
    ++tag_start_;
    return false;
  }
  // No marker has its first letter twice, so only this letter can begin another.
  const bool keeps = is_space(letter) || letter == marker[0];
  released.append(held_, 0, held_.size() - (keeps ? 1 : 0));
  held_.assign(keeps ? 1 : 0, letter);
  tag_start_ = is_space(letter) ? 1 : 0;
  return false;
}

void AnswerParser::at_start(char letter, ChoiceUpdate& update) {
  std::string text;
  const bool opens = hold_until(kThinkOpen, letter, text);
  if (!opens && text.empty()) return;
  const std::string rest = std::exchange(held_, {});
  tag_start_ = 0;
  place_ = opens ? Place::Reasoning : Place::Text;
  if (!opens) push(text + rest, update);
}

void AnswerParser::in_reasoning(char letter, ChoiceUpdate& update) {
  has_reasoning_ |= !is_space(letter);
  if (!has_reasoning_ || !hold_until(kThinkClose, letter, update.reasoning)) return;
  held_.clear();
  tag_start_ = 0;
  place_ = Place::AfterReasoning;
}

void AnswerParser::in_text(char letter, ChoiceUpdate& update) {
  if (shape_->tools.empty()) {
    update.text += letter;
  } else if (shape_->format == ToolFormat::Llama3 && letter == '{' && !has_text_ &&
             tag_start_ == held_.size()) {
    place_ = Place::BeforeCall;
    around_calls(letter, update);
  } else if (hold_until(syntax_of(shape_->format).marker, letter, update.text)) {
    open_calls();
  }
  has_text_ |= !is_space(letter);
}

void AnswerParser::open_calls() {
  tag_start_ = held_.size();
  place_ = shape_->format == ToolFormat::MistralArgs ? Place::Name : Place::BeforeCall;
}

// Models put calls side by side in many ways: in lists, after commas or semicolons, or in tags of their own.
void AnswerParser::around_calls(char letter, ChoiceUpdate& update) {
  const bool after = place_ == Place::AfterCall;
  const std::string_view marker = syntax_of(shape_->format).marker;
  held_ += letter;
  const std::string_view tag = std::string_view(held_).substr(tag_start_);
  if (tag == "{") {
    scan_ = {};
    place_ = Place::Call;
  } else if (after && tag == marker) {
    open_calls();
  } else if (after && tag == kHermesClose) {
    held_.clear();
    tag_start_ = 0;
  } else if (after && (marker.starts_with(tag) || kHermesClose.starts_with(tag))) {
    return;
  } else if (tag.size() == 1 &&
             (is_space(letter) || std::string_view(after ? ",;]" : "[").find(letter) != std::string::npos)) {
    ++tag_start_;
  } else {
    if (after) held_.erase(0, tag_start_);
    give_up(update);
  }
}

void AnswerParser::in_name(char letter, ChoiceUpdate& update) {
  held_ += letter;
  const std::string_view text = std::string_view(held_).substr(tag_start_);
  if (text.size() > kMaxNameBytes) return give_up(update);
  if (!text.ends_with(syntax_of(shape_->format).middle)) return;
  const size_t start = text.find_first_not_of(' ');
  scan_ = {};
  scan_.bare = true;
  scan_.key = "arguments";
  scan_.name = text.substr(start, text.find('[') - start);
  if (!shape_->tools.contains(scan_.name)) return give_up(update);
  place_ = Place::Call;
}

void AnswerParser::in_call(char letter, ChoiceUpdate& update) {
  if (!scan_.announced) held_ += letter;
  if (scan_.depth == 1 && !scan_.in_string) {
    if (is_space(letter)) return;
    if (letter == '{' && holds_arguments(scan_.key) && !scan_.announced && !scan_.name.empty()) {
      announce(update);
      scan_.streams = true;
    } else if (scan_.bare) {
      return give_up(update);
    } else if (letter == ':' && !scan_.key) {
      scan_.key = json_string(std::exchange(scan_.token, {}));
      const bool known =
          holds_arguments(scan_.key) || scan_.key == "name" || scan_.key == "type" || scan_.key == "id";
      if (!known && !scan_.announced) give_up(update);
      return;
    } else if (letter == ',' || letter == '}') {
      if (!end_member() && !scan_.announced) return give_up(update);
      if (letter == '}') end_call(update);
      return;
    }
  }

  if (scan_.in_string) {
    const bool escaped = std::exchange(scan_.escaped, !scan_.escaped && letter == '\\');
    scan_.in_string = escaped || letter != '"';
  } else if (letter == '"') {
    scan_.in_string = true;
  } else if (letter == '{' || letter == '[') {
    ++scan_.depth;
  } else if ((letter == '}' || letter == ']') && scan_.depth > 1) {
    --scan_.depth;
  }
  if (!scan_.streams) return scan_.token.push_back(letter);
  add_arguments({&letter, 1}, update);
  scan_.streams = scan_.depth > 1;
  if (!scan_.streams && scan_.bare) end_call(update);
}

// False if the member shows that this is no call.
bool AnswerParser::end_member() {
  const std::optional<std::string> key = std::exchange(scan_.key, std::nullopt);
  const std::string value = std::exchange(scan_.token, {});
  if (holds_arguments(key)) scan_.arguments = json_string(value).value_or(value);
  if (key != "name") return key.has_value();
  scan_.name = json_string(value).value_or("");
  return shape_->tools.contains(scan_.name);
}

void AnswerParser::end_call(ChoiceUpdate& update) {
  if (!scan_.announced) {
    if (scan_.name.empty()) return give_up(update);
    announce(update);
    add_arguments(scan_.arguments.empty() || scan_.arguments == "null" ? "{}" : scan_.arguments, update);
  }
  place_ = Place::AfterCall;
}

void AnswerParser::announce(ChoiceUpdate& update) {
  scan_.announced = true;
  held_.clear();
  tag_start_ = 0;
  if (++calls_ == 1 || shape_->parallel_calls)
    update.tool_calls.push_back({.index = calls_ - 1, .id = new_call_id(shape_->format), .name = scan_.name});
}

void AnswerParser::add_arguments(std::string_view text, ChoiceUpdate& update) const {
  if (calls_ > 1 && !shape_->parallel_calls) return;
  if (update.tool_calls.empty()) update.tool_calls.push_back({.index = calls_ - 1});
  update.tool_calls.back().arguments += text;
}

void AnswerParser::give_up(ChoiceUpdate& update) {
  update.text += std::exchange(held_, {});
  tag_start_ = 0;
  has_text_ = true;
  place_ = Place::Text;
}

}  // namespace gorgon
