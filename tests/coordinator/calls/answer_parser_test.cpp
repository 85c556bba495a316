#include "coordinator/text/calls/answer_parser.h"

#include <gtest/gtest.h>

#include "tests/harness/dice.h"

namespace gorgon {
namespace {

// As "reasoning|text|name(arguments)...", from pieces of at most `longest` bytes.
std::string parsed(std::string_view text, const AnswerShape& shape, int longest) {
  AnswerParser parser(shape);
  Update whole;
  Dice dice(longest);
  for (bool last = false; !last;) {
    Update update;
    const std::string_view piece = text.substr(0, dice.between(1, longest));
    text.remove_prefix(piece.size());
    parser.push(piece, update.choices.emplace_back());
    last = text.empty();
    if (last) parser.finish(update.choices[0]);
    append(whole, std::move(update));
  }
  std::string summary = whole.choices[0].reasoning + "|" + whole.choices[0].text + "|";
  for (const ToolCall& call : whole.choices[0].tool_calls) summary += call.name + "(" + call.arguments + ")";
  return summary;
}

std::string parsed(std::string_view text, ToolFormat format, Reasoning reasoning = Reasoning::InText) {
  const AnswerShape shape{reasoning, format, {"f", "g"}};
  const std::string summary = parsed(text, shape, 1);
  for (const int longest : {3, 9, 1000}) EXPECT_EQ(parsed(text, shape, longest), summary);
  return summary;
}

TEST(AnswerParser, FindsCallsHoweverTheyAreSpelled) {
  using enum ToolFormat;
  EXPECT_EQ(
      parsed(R"(<<tool_call>{"name":"f","arguments":{"a":"\"}</tool_call>"}}</tool_call> Done)", Hermes),
      R"(|<Done|f({"a":"\"}</tool_call>"}))");
  EXPECT_EQ(
      parsed(R"(<tool_call>[{"arguments": {"a": [1]}, "name": "g"}, {"name": "f"}]</tool_call>)", Hermes),
      R"(||g({"a": [1]})f({}))");
  EXPECT_EQ(parsed(R"(<tool_call>{"name": "f", "arguments": "{\"a\": 1}"})", Hermes), R"(||f({"a": 1}))");
  EXPECT_EQ(parsed(R"( {"type": "function", "name": "f", "parameters": {}})", Llama3), "||f({})");
  EXPECT_EQ(parsed(R"([TOOL_CALLS] [{"name": "f", "arguments": {}}])", Mistral), "||f({})");
  EXPECT_EQ(parsed(R"(a [TOOL_CALLS]f[ARGS]{"a": {}}[TOOL_CALLS]g[ARGS] {})", MistralArgs),
            R"(|a|f({"a": {}})g({}))");
}

TEST(AnswerParser, KeepsAllThatIsNoCall) {
  using enum ToolFormat;
  for (const ToolFormat format : {Llama3, Hermes, Mistral, MistralArgs}) {
    for (const std::string text :
         {" a \n", "a <tool_c", "<tool_call>", "<tool_call>oops</tool_call> ",
          R"(<tool_call>{"name": "other", "arguments": {}})", R"({"name": "Ann", "age": 3})", R"({"a": 1})",
          "{}", R"(See {"name": "f", "parameters": {}})", R"({"name": "f)", "[TOOL_CALLS]other[ARGS]{}",
          "[TOOL_CALLS]f[ARGS]3", "[TOOL_CALLS][]", "<|python_tag|>print(1)"}) {
      EXPECT_EQ(parsed(text, format), "|" + text + "|");
    }
  }
}

TEST(AnswerParser, GivesTheStartOfACallThatIsCutShort) {
  EXPECT_EQ(parsed(R"(<tool_call>{"name": "f", "arguments": {"a": "b)", ToolFormat::Hermes),
            R"(||f({"a": "b))");
}

TEST(AnswerParser, SplitsOffReasoning) {
  using enum Reasoning;
  const auto split = [](std::string_view text, Reasoning reasoning) {
    return parsed(text, ToolFormat::Hermes, reasoning);
  };
  EXPECT_EQ(split("\n<think>\na <tool_call>\n</think>\n\nb", Optional), "a <tool_call>|b|");
  EXPECT_EQ(split("<think>\n\n</think>\n\n<tool_call>{\"name\": \"f\"}", Optional), "||f({})");
  EXPECT_EQ(split(" <thin> <think>a</think>", Optional), "| <thin> <think>a</think>|");
  EXPECT_EQ(split("a</think>b", Open), "a|b|");
  EXPECT_EQ(split("a </thi", Open), "a </thi||");
  EXPECT_EQ(split("<think>a</think>b", InText), "|<think>a</think>b|");
}

}  // namespace
}  // namespace gorgon
