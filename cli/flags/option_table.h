#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/errors.h"

namespace gorgon {

// Each throws InputError unless the whole text is one such value.
void parse_value(const std::string& text, bool& target);
void parse_value(const std::string& text, int& target);
void parse_value(const std::string& text, int64_t& target);
void parse_value(const std::string& text, uint64_t& target);
void parse_value(const std::string& text, float& target);
void parse_value(const std::string& text, double& target);
void parse_value(const std::string& text, std::string& target);
void parse_value(const std::string& text, std::filesystem::path& target);

template <class Value>
using Choices = std::vector<std::pair<std::string, Value>>;

// "a|b|c"
template <class Value>
std::string names_of(const Choices<Value>& choices) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "" : "|") + choice.first;
  return names;
}

template <class Value>
Value parse_choice(const std::string& text, const Choices<Value>& choices) {
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
  }
  throw InputError("'" + text + "' is not one of " + names_of(choices));
}

// One flag. Its name has no leading dashes; users may write its other dashes as underscores.
struct Option {
  enum class Arity { Switch, One, Many };

  std::string name;
  std::string help;
  std::string group;
  std::string placeholder;
  std::string default_text;
  Arity arity = Arity::One;
  bool is_required = false;
  double minimum = -std::numeric_limits<double>::infinity();
  double maximum = std::numeric_limits<double>::infinity();
  // Called for each value given; for a switch, with "true" or "false". Throws InputError.
  std::function<void(const std::string&)> store;

  Option& required();
  Option& value_name(std::string text);  // For the help: FILE, HOST:PORT.
  Option& at_least(double bound);        // For numbers.
  Option& at_most(double bound);
  Option& also_takes(Choices<std::string> spellings);  // Other spellings, each with the value that it means.
};

// A command's flags. Targets must outlive parse(), and what they hold beforehand is the default.
class OptionTable {
 public:
  // The heading under which the help lists the flags added from here on.
  void group(std::string heading) { group_ = std::move(heading); }

  Option& add_parsed(std::string name, std::string help, std::function<void(const std::string&)> store);

  // A bool is a switch: `--name` or `--name=false`.
  template <class Value>
  Option& add(std::string name, Value& target, std::string help) {
    Option& option = add_typed<Value>(std::move(name), std::move(help),
                                      [&target](Value value) { target = std::move(value); });
    if constexpr (std::is_arithmetic_v<Value> || std::is_same_v<Value, std::string>) {
      if (target != Value{}) option.default_text = fmt::format("{}", target);
    }
    return option;
  }

  template <class Value>
  Option& add(std::string name, std::optional<Value>& target, std::string help) {
    return add_typed<Value>(std::move(name), std::move(help),
                            [&target](Value value) { target = std::move(value); });
  }

  // Takes one or more values, and may be repeated. They are appended.
  template <class Value>
  Option& add(std::string name, std::vector<Value>& target, std::string help) {
    Option& option = add_typed<Value>(std::move(name), std::move(help),
                                      [&target](Value value) { target.push_back(std::move(value)); });
    option.arity = Option::Arity::Many;
    return option;
  }

  template <class Value>
  Option& add_choice(std::string name, Value& target, const Choices<std::type_identity_t<Value>>& choices,
                     std::string help) {
    Option& option =
        add_parsed(std::move(name), std::move(help),
                   [&target, choices](const std::string& text) { target = parse_choice(text, choices); });
    for (const auto& [text, value] : choices) {
      if (value == target) option.default_text = text;
    }
    return option.value_name(names_of(choices));
  }

  // Calls `declare`, and has `changed_by` name the first of its flags that changes `watched`.
  template <class Watched>
  void watch(const Watched& watched, std::string& changed_by, const std::function<void()>& declare) {
    const size_t first = options_.size();
    declare();
    for (size_t index = first; index < options_.size(); ++index) {
      Option& option = options_[index];
      option.store = [&watched, &changed_by, &option, store = option.store](const std::string& text) {
        const auto before = std::make_unique<Watched>(watched);
        store(text);
        bool asks = true;  // A switch that is turned off asks for nothing.
        if (option.arity == Option::Arity::Switch) parse_value(text, asks);
        if (asks && changed_by.empty() && watched != *before) changed_by = option.name;
      };
    }
  }

  // Stores the arguments' values, or returns the help if they ask for it. Throws InputError.
  std::optional<std::string> parse(const std::string& command, const std::string& summary,
                                   std::vector<std::string> arguments) const;

 private:
  template <class Value, class Store>
  Option& add_typed(std::string name, std::string help, Store store) {
    Option& option = add_parsed(std::move(name), std::move(help), [store](const std::string& text) {
      Value value{};
      parse_value(text, value);
      store(std::move(value));
    });
    if (std::is_same_v<Value, bool>) option.arity = Option::Arity::Switch;
    if (std::is_same_v<Value, std::filesystem::path>) return option.value_name("PATH");
    return option.value_name(std::is_integral_v<Value> ? "N" : std::is_arithmetic_v<Value> ? "X" : "TEXT");
  }

  std::deque<Option> options_;
  std::string group_ = "Options";
};

}  // namespace gorgon
