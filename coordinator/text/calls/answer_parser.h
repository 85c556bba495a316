#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "coordinator/request/request.h"
#include "coordinator/text/calls/tool_format.h"

namespace gorgon {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

enum class Reasoning {
  InText,    // It is left where it is.
  Optional,  // The answer may start with it.
  Open,      // The prompt has opened it.
};

// What to look for in an answer.
struct AnswerShape {
  Reasoning reasoning = Reasoning::InText;
  ToolFormat format = ToolFormat::Hermes;
  std::set<std::string> tools = {};  // Those that may be called.
  bool parallel_calls = true;

  bool is_plain() const { return reasoning == Reasoning::InText && tools.empty(); }
};

// Splits an answer into reasoning, text and tool calls, as it grows. The result does not depend on how the
// text comes in. What looks like a call but is none stays text.
class AnswerParser {
 public:
  // `shape` must outlive the parser.
  explicit AnswerParser(const AnswerShape& shape);

  // These add what is now certain to the update's reasoning, text and tool_calls.
  void push(std::string_view text, ChoiceUpdate& update);
  void finish(ChoiceUpdate& update);

  bool has_calls() const { return calls_ > 0; }

 private:
  enum class Place { Start, Reasoning, AfterReasoning, Text, BeforeCall, Name, Call, AfterCall };

  // Where a scan stands in the JSON object of one call.
  struct Scan {
    int depth = 1;
    bool in_string = false;
    bool escaped = false;
    bool bare = false;  // There is no object around the arguments.
    std::string token;  // The key or value being read.
    std::optional<std::string> key;
    std::string name;
    std::string arguments;  // Those that came before the name.
    bool announced = false;
    bool streams = false;
  };

  void take(char letter, ChoiceUpdate& update);
  void at_start(char letter, ChoiceUpdate& update);
  void in_reasoning(char letter, ChoiceUpdate& update);
  void in_text(char letter, ChoiceUpdate& update);
  void around_calls(char letter, ChoiceUpdate& update);
  void in_name(char letter, ChoiceUpdate& update);
  void in_call(char letter, ChoiceUpdate& update);
  bool end_member();
  void end_call(ChoiceUpdate& update);
  void open_calls();
  void announce(ChoiceUpdate& update);
  void add_arguments(std::string_view text, ChoiceUpdate& update) const;
  void give_up(ChoiceUpdate& update);
  bool hold_until(std::string_view marker, char letter, std::string& released);

  const AnswerShape* shape_;
  Place place_ = Place::Start;
  std::string held_;      // Not yet known to be text.
  size_t tag_start_ = 0;  // In `held_`, after the white space and punctuation that lead it.
  bool has_text_ = false;
  bool has_reasoning_ = false;
  Scan scan_;
  int calls_ = 0;
};

}  // namespace gorgon
