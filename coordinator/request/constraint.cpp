#include "coordinator/request/constraint.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"
#include "coordinator/text/grammar/pattern.h"
#include "coordinator/text/grammar/schema.h"
#include "coordinator/text/templates/chat_template.h"
#include "coordinator/text/utf8.h"
#include "coordinator/text/work_limit.h"

namespace gorgon {
namespace {

using grammar::either;
using grammar::literal;
using grammar::Rule;
using grammar::sequence;
using Json = OrderedJson;

constexpr double kSecondsForSchemas = 1;
constexpr size_t kMaxTools = 512;
constexpr size_t kMaxToolNameBytes = 128;
constexpr size_t kMaxChoiceTexts = 10'000;

Json object_field(const JsonString& text, const char* field) {
  if (text.empty()) return Json::object();
  Json value = parse_ordered_json(text, field);
  if (!value.is_object()) refuse(fmt::format("{} must be an object", field));
  return value;
}

std::string text_field(const Json& value, const std::string& field) {
  if (!value.is_string()) refuse(field + " must be a string");
  return value;
}

Rule regex(std::string_view pattern) { return {Rule::Kind::Regex, grammar::plain_regex(pattern)}; }
Rule any_object() { return grammar::enforceable_object(Json::object(), ""); }

Rule schema_rule(const Json& schema, const std::string& field) {
  if (schema.is_null()) refuse(field + " is required");
  return grammar::enforceable_schema(
      schema.is_string() ? parse_ordered_json(schema.get<std::string>(), field) : schema, field);
}

std::optional<Rule> response_format_rule(const Json& format) {
  const Json& type = member(format, "type");
  if (format.empty() || type == "text") return std::nullopt;
  // llama.cpp's clients put the schema beside the type.
  if (type != "json_object" && type != "json_schema")
    refuse("response_format.type must be text, json_object or json_schema");
  if (!member(format, "schema").is_null()) return schema_rule(format["schema"], "response_format.schema");
  if (type == "json_object") return any_object();
  return schema_rule(member(member(format, "json_schema"), "schema"), "response_format.json_schema.schema");
}

Rule choice_rule(const Json& texts, const std::string& field) {
  if (!texts.is_array() || texts.empty()) refuse(field + " must be a list of at least one string");
  check_count(field, texts.size(), kMaxChoiceTexts);
  std::vector<Rule> options;
  for (const Json& text : texts) options.push_back(literal(text_field(text, "each item of " + field)));
  return either(std::move(options));
}

std::optional<Rule> structured_rule(const Json& options) {
  std::vector<Rule> rules;
  for (const auto& [name, value] : options.items()) {
    const std::string field = "structured_outputs." + name;
    // Those that start with "disable" ask for what is always so here.
    if (value.is_null() || (value == false && name != "json") || name.starts_with("disable_")) continue;
    if (name == "json") {
      rules.push_back(schema_rule(value, field));
    } else if (name == "json_object") {
      rules.push_back(any_object());
    } else if (name == "choice") {
      rules.push_back(choice_rule(value, field));
    } else if (name == "grammar") {
      rules.push_back({Rule::Kind::Source, text_field(value, field)});
    } else if (name != "regex") {
      refuse(fmt::format("{} in structured_outputs is not supported", quoted_excerpt(name)));
    } else {
      try {
        rules.push_back(regex(text_field(value, field)));
      } catch (const grammar::PatternError& error) {
        refuse(fmt::format("{} cannot be enforced: {}", field, error.what()));
      }
    }
  }
  if (rules.size() > 1)
    refuse("structured_outputs takes only one of json, json_object, regex, choice and grammar");
  return rules.empty() ? std::nullopt : std::optional(std::move(rules[0]));
}

std::optional<Rule> format_rule(const SamplingParams& params) {
  std::optional<Rule> format = response_format_rule(object_field(params.response_format, "response_format"));
  std::optional<Rule> structured =
      structured_rule(object_field(params.structured_outputs, "structured_outputs"));
  if (format && structured) refuse("response_format cannot be combined with structured_outputs");
  return format ? std::move(format) : std::move(structured);
}

struct Tool {
  std::string name;
  std::string field;
  Json parameters;
  bool strict = false;
};

std::string function_name(const Json& tool, const std::string& field) {
  if (member(tool, "type") != "function" && !member(tool, "type").is_null())
    refuse(field + ".type must be 'function'");
  std::string name = text_field(member(member(tool, "function"), "name"), field + ".function.name");
  const auto breaks_syntax = [](unsigned char letter) {
    return letter < ' ' || letter == '"' || letter == '\\' || letter == '[';
  };
  if (name.empty() || name.size() > kMaxToolNameBytes || std::ranges::any_of(name, breaks_syntax)) {
    refuse(fmt::format(
        "{}.function.name must have 1 to {} bytes, without quotes, brackets or control characters", field,
        kMaxToolNameBytes));
  }
  return name;
}

std::vector<Tool> read_tools(const JsonString& text) {
  const Json list = text.empty() ? Json::array() : parse_ordered_json(text, "tools");
  if (!list.is_array()) refuse("tools must be a list");
  check_count("tools", list.size(), kMaxTools);
  std::vector<Tool> tools;
  for (const Json& entry : list) {
    const std::string field = fmt::format("tools[{}]", tools.size());
    const Json& function = member(entry, "function");
    Tool tool{function_name(entry, field), field + ".function.parameters", member(function, "parameters"),
              member(function, "strict") == true};
    if (!tool.parameters.is_null() && !tool.parameters.is_object()) refuse(tool.field + " must be an object");
    if (tool.parameters.is_null()) tool.parameters["additionalProperties"] = false;
    if (std::ranges::count(tools, tool.name, &Tool::name) > 0)
      refuse(fmt::format("tools has two functions named {}", quoted_excerpt(tool.name)));
    tools.push_back(std::move(tool));
  }
  return tools;
}

struct ToolChoice {
  std::vector<Tool> tools;  // Those that may be called.
  bool required = false;
  bool single = false;
};

ToolChoice choose_tools(const SamplingParams& params) {
  std::vector<Tool> tools = read_tools(params.tools);
  const bool is_object = utf8::trim_start(utf8::repair(params.tool_choice.substr(0, 64))).starts_with('{');
  const Json choice = is_object ? parse_ordered_json(params.tool_choice, "tool_choice")
                                : Json(std::string(params.tool_choice));
  const bool single = !params.parallel_tool_calls;
  if (choice == "none") return {};
  if (choice == "" || choice == "auto") return {std::move(tools), false, single};
  if (tools.empty()) refuse("tool_choice needs tools, unless it is 'none' or 'auto'");
  if (choice == "required" || choice == "any") return {std::move(tools), true, single};
  if (!is_object) refuse("tool_choice must be 'none', 'auto', 'required', or an object that names tools");

  const auto named = [&](const Json& entry, const char* field) {
    const std::string name = function_name(entry, field);
    const auto found = std::ranges::find(tools, name, &Tool::name);
    if (found == tools.end())
      refuse(fmt::format("tool_choice names {}, which is not in tools", quoted_excerpt(name)));
    return *found;
  };
  if (member(choice, "type") != "allowed_tools") return {{named(choice, "tool_choice")}, true, true};
  const Json& allowed = member(choice, "allowed_tools");
  const Json& mode = member(allowed, "mode");
  if (mode != "auto" && mode != "required")
    refuse("tool_choice.allowed_tools.mode must be 'auto' or 'required'");
  ToolChoice chosen{{}, mode == "required", single};
  check_count("tool_choice.allowed_tools.tools", member(allowed, "tools").size(), tools.size());
  for (const Json& entry : member(allowed, "tools"))
    chosen.tools.push_back(named(entry, "tool_choice.allowed_tools.tools[]"));
  if (chosen.required && chosen.tools.empty()) refuse("tool_choice.allowed_tools.tools is empty");
  return chosen;
}

// Only a strict tool is refused for its schema. Another's arguments are then any object.
Rule arguments_rule(const Tool& tool) {
  try {
    return grammar::enforceable_object(tool.parameters, tool.field);
  } catch (const RequestError&) {
    if (tool.strict) throw;
    return any_object();
  }
}

Rule calls_rule(const ToolChoice& choice, ToolFormat format) {
  const CallSyntax& syntax = syntax_of(format);
  const auto text = [](std::string_view part) { return literal(std::string(part)); };
  const Rule id = format == ToolFormat::MistralArgs
                      ? grammar::optional(sequence({text("[CALL_ID]"), regex("[a-zA-Z0-9]{9}")}))
                      : text("");
  std::vector<Rule> options;
  for (const Tool& tool : choice.tools)
    options.push_back(sequence({literal(tool.name), id, text(syntax.middle), arguments_rule(tool)}));
  const Rule call = sequence({text(syntax.head), either(std::move(options)), text(syntax.tail)});
  const Rule opening =
      format == ToolFormat::Llama3 ? grammar::optional(text(syntax.marker)) : text(syntax.opening);
  const bool single = choice.single || syntax.one_call;
  return sequence(
      {opening, single ? call : grammar::list(call, std::string(syntax.separator)), text(syntax.closing)});
}

// Text of the model's own, in which a call can only be one that `calls` allows.
Rule text_or_calls(Rule calls, ToolFormat format) {
  Rule text = grammar::text_until(std::string(syntax_of(format).marker));
  if (format != ToolFormat::Llama3) return sequence({std::move(text), grammar::optional(std::move(calls))});
  return either({std::move(calls), sequence({regex(R"([^{<\s]|<[^|])"), std::move(text)})});
}

std::optional<Rule> answer_rule(const SamplingParams& params, const ToolChoice& choice,
                                ToolFormat format) try {
  const WorkLimit limit(kSecondsForSchemas);
  std::optional<Rule> text = format_rule(params);
  if (choice.required) return calls_rule(choice, format);
  if (choice.tools.empty()) return text;
  if (text) return either({calls_rule(choice, format), std::move(*text)});
  if (std::ranges::none_of(choice.tools, &Tool::strict)) return std::nullopt;
  return text_or_calls(calls_rule(choice, format), format);
} catch (const WorkLimit::Exceeded& error) {
  refuse(fmt::format("a schema's $ref, anyOf or oneOf make it too large to read: {}", error.what()));
}

bool has_token(const Tokenizer& tokenizer, std::string_view text) {
  return std::ranges::any_of(tokenizer.encode(text, AddSpecial::No),
                             [&](TokenId token) { return tokenizer.token_bytes(token) == text; });
}

}  // namespace

Constraint constraint_of(const SamplingParams& params, std::span<const TokenId> prompt, bool is_chat,
                         const EngineInfo& engine) {
  if (params.response_format.empty() && params.structured_outputs.empty() && params.tools.empty() &&
      params.tool_choice.empty() && !params.include_reasoning) {
    return {};
  }
  const ToolChoice choice = choose_tools(params);
  const ToolFormat format =
      engine.chat_template != nullptr ? engine.chat_template->tool_format() : ToolFormat::Hermes;
  Constraint constraint{answer_rule(params, choice, format),
                        {.format = format, .parallel_calls = !choice.single}};
  auto& [rule, shape] = constraint;
  for (const Tool& tool : choice.tools) shape.tools.insert(tool.name);
  if (!rule && shape.tools.empty() && !params.include_reasoning) return constraint;
  if (engine.tokenizer == nullptr)
    refuse("constrained output, tools and reasoning need a tokenizer, and this model has none");
  if (!shape.tools.empty() && !is_chat) refuse("tools need a chat");

  const Tokenizer& tokenizer = *engine.tokenizer;
  const std::string ending(
      utf8::trim_end(tokenizer.decode(prompt.last(std::min<size_t>(prompt.size(), 16)), SkipSpecial::No)));
  const auto thought = [] {
    return sequence({grammar::text_until(std::string(kThinkClose)), literal(std::string(kThinkClose)),
                     regex("\\n{0,2}")});
  };
  if (ending.ends_with(kThinkOpen)) {
    shape.reasoning = Reasoning::Open;
    if (rule) rule = sequence({thought(), std::move(*rule)});
  } else if (params.include_reasoning && !ending.ends_with(kThinkClose) &&
             (!rule || has_token(tokenizer, kThinkOpen))) {
    shape.reasoning = Reasoning::Optional;
    if (rule)
      rule = sequence(
          {grammar::optional(sequence({literal(std::string(kThinkOpen)), thought()})), std::move(*rule)});
  }
  // Such a tokenizer's answers start with a space, which decoding takes off.
  if (rule && is_chat && !params.continue_final_message && tokenizer.strips_leading_space())
    rule = sequence({grammar::optional(literal(" ")), std::move(*rule)});
  return constraint;
}

}  // namespace gorgon
