#include "cli/flags/option_table.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>

#include "cli/flags/advice.h"

namespace gorgon {
namespace {

// Finite, because CLI11 splits a value such as "[a, b]" if a flag may take any number of them.
constexpr int kMostValues = 1 << 20;
constexpr size_t kHelpColumn = 36;

template <class Number>
void parse_number(const std::string& text, Number& target, const char* kind) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, target);
  if (error == std::errc::result_out_of_range) throw InputError(fmt::format("{} is out of range", text));
  if (error != std::errc{} || stop != end || !std::isfinite(static_cast<double>(target))) {
    throw InputError(fmt::format("'{}' is not {}", text, kind));
  }
}

void check_bounds(const Option& option, const std::string& text) {
  if (std::isinf(option.minimum) && std::isinf(option.maximum)) return;
  double number = 0;
  parse_value(text, number);
  if (number < option.minimum)
    throw InputError(fmt::format("must be at least {}, not {}", option.minimum, text));
  if (number > option.maximum)
    throw InputError(fmt::format("must be at most {}, not {}", option.maximum, text));
}

void store(const Option& option, const std::string& text) {
  try {
    option.store(text);
    check_bounds(option, text);
  } catch (const InputError& error) {
    throw InputError(fmt::format("--{}: {}", option.name, error.what()));
  }
}

CLI::Option* declare(CLI::App& app, const Option& option) {
  std::string help = option.help;
  if (option.is_required) help += " (required)";
  if (!option.default_text.empty()) help += " (default: " + option.default_text + ")";
  const std::string flag = "--" + option.name;
  if (option.arity == Option::Arity::Switch) return app.add_flag(flag)->description(help);
  CLI::Option* declared = app.add_option(flag)->description(help);
  if (option.arity == Option::Arity::One) return declared->option_text(option.placeholder)->take_last();
  return declared->option_text(option.placeholder + "...")->expected(1, kMostValues)->take_all();
}

void respell_with_dashes(const std::deque<Option>& options, std::string& argument) {
  std::string flag = argument.substr(0, argument.find('='));
  std::ranges::replace(flag, '_', '-');
  if (std::ranges::any_of(options, [&](const Option& option) { return flag == "--" + option.name; })) {
    argument.replace(0, flag.size(), flag);
  }
}

}  // namespace

void parse_value(const std::string& text, bool& target) {
  target = parse_choice<bool>(text, {{"true", true}, {"false", false}, {"1", true}, {"0", false}});
}
void parse_value(const std::string& text, int& target) { parse_number(text, target, "a whole number"); }
void parse_value(const std::string& text, int64_t& target) { parse_number(text, target, "a whole number"); }
void parse_value(const std::string& text, uint64_t& target) {
  parse_number(text, target, "a whole number of at least 0");
}
void parse_value(const std::string& text, float& target) { parse_number(text, target, "a number"); }
void parse_value(const std::string& text, double& target) { parse_number(text, target, "a number"); }
void parse_value(const std::string& text, std::string& target) { target = text; }
void parse_value(const std::string& text, std::filesystem::path& target) {
  if (text.empty()) throw InputError("the path is empty");
  target = text;
}

Option& Option::required() {
  is_required = true;
  return *this;
}

Option& Option::value_name(std::string text) {
  placeholder = std::move(text);
  return *this;
}

Option& Option::at_least(double bound) {
  minimum = bound;
  return *this;
}

Option& Option::at_most(double bound) {
  maximum = bound;
  return *this;
}

Option& Option::also_takes(Choices<std::string> spellings) {
  store = [spellings = std::move(spellings), store = store](const std::string& text) {
    const auto found = std::ranges::find(spellings, text, &Choices<std::string>::value_type::first);
    store(found == spellings.end() ? text : found->second);
  };
  return *this;
}

Option& OptionTable::add_parsed(std::string name, std::string help,
                                std::function<void(const std::string&)> store) {
  Option& option = options_.emplace_back();
  option.name = std::move(name);
  std::ranges::replace(option.name, '_', '-');
  option.help = std::move(help);
  option.group = group_;
  option.store = std::move(store);
  return option.value_name("TEXT");
}

std::optional<std::string> OptionTable::parse(const std::string& command, const std::string& summary,
                                              std::vector<std::string> arguments) const {
  CLI::App app(summary, command);
  app.get_formatter()->column_width(kHelpColumn);
  for (const Option& option : options_) declare(app, option)->group(option.group);
  for (std::string& argument : arguments) respell_with_dashes(options_, argument);
  std::ranges::reverse(arguments);  // CLI11 reads from the back.
  try {
    app.allow_extras()->parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}; see `{} --help`", error.what(), command));
  }
  if (const auto unknown = app.remaining(); !unknown.empty()) {
    std::vector<std::string> names;
    for (const Option& option : options_) names.push_back(option.name);
    const std::string advice = advice_on(unknown.front(), names);
    throw InputError(fmt::format("unknown argument '{}'; {}{}see `{} --help`", unknown.front(), advice,
                                 advice.empty() ? "" : "; ", command));
  }
  for (const Option& option : options_) {
    const auto& values = app.get_option("--" + option.name)->results();
    if (option.is_required && values.empty()) throw InputError("--" + option.name + " is required");
    for (const std::string& value : values) store(option, value);
  }
  return std::nullopt;
}

}  // namespace gorgon
