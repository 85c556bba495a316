#include "cli/flags/sampling_flags.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <sstream>

#include <nlohmann/json.hpp>

#include "coordinator/request/constraint.h"
#include "coordinator/request/sampling_fields.h"
#include "coordinator/request/validation.h"
#include "coordinator/text/tokenizer/tokenizer.h"

namespace gorgon {
namespace {

using nlohmann::json;

constexpr std::array<std::string_view, 3> kEngineFlagsToo{"medusa_choices", "attention_window",
                                                          "sink_tokens"};

struct Form {
  Option::Arity arity = Option::Arity::One;
  const char* placeholder = "";
  bool real = false;
  bool number_list = false;
};

template <class Value>
constexpr Form kForm{Option::Arity::One, std::is_integral_v<Value> ? "N" : "X",
                     std::is_floating_point_v<Value>};
template <>
constexpr Form kForm<bool>{Option::Arity::Switch};
template <>
constexpr Form kForm<std::string>{Option::Arity::One, "TEXT"};
template <>
constexpr Form kForm<JsonString>{Option::Arity::One, "JSON"};
template <>
constexpr Form kForm<EarlyStopping>{Option::Arity::One, "true|false|never"};
template <>
constexpr Form kForm<Acceptance>{Option::Arity::One, "exact|typical"};
template <>
constexpr Form kForm<std::vector<TokenBias>>{Option::Arity::One, "JSON"};
template <>
constexpr Form kForm<IntLists>{Option::Arity::One, "JSON"};
template <>
constexpr Form kForm<std::vector<std::string>>{Option::Arity::Many, "TEXT"};
template <class Value>
constexpr Form kForm<std::optional<Value>> = kForm<Value>;
template <class Value>
constexpr Form kForm<std::vector<Value>>{Option::Arity::Many, kForm<Value>.placeholder, kForm<Value>.real,
                                         true};

// Other flags take ".5" and "1.", which JSON does not.
json value_of(const std::string& text, Form form) {
  if (!form.real) return text;
  try {
    double number = 0;
    parse_value(text, number);
    return number;
  } catch (const InputError&) {
    return text;  // The field's reader refuses it by name.
  }
}

void store(SamplingParams& params, const SamplingField& field, Form form, const std::string& text) {
  json value = value_of(text, form);
  if (form.arity == Option::Arity::Many) {
    value = get_sampling_field(params, field);
    for (const std::string& item : form.number_list ? split_number_list(text) : std::vector{text}) {
      value.push_back(value_of(item, form));
    }
  }
  try {
    set_sampling_field(params, field, value);
  } catch (const RequestError& error) {
    throw InputError(error.what());
  }
}

}  // namespace

void declare_sampling(OptionTable& options, SamplingParams& params) {
  options.group("Sampling");
  for (const SamplingField& field : sampling_fields()) {
    if (std::ranges::count(kEngineFlagsToo, field.name) > 0) continue;
    const Form form = std::visit([]<class Value>(Value SamplingParams::* /*member*/) { return kForm<Value>; },
                                 field.member);
    std::string name(field.name);
    std::ranges::replace(name, '_', '-');
    Option& option = options.add_parsed(
        name, std::string(field.help),
        [&params, &field, form](const std::string& text) { store(params, field, form, text); });
    option.value_name(form.placeholder).arity = form.arity;

    const json preset = get_sampling_field(params, field);
    if (preset.is_number() && preset > 0) option.default_text = fmt::format("{:g}", preset.get<double>());
    if (preset.is_string()) option.default_text = preset.get<std::string>();
    if (preset == true) option.default_text = "true";
  }
  options.group("Options");
}

void check_sampling(SamplingParams params, bool is_chat, std::optional<int> vocab_size) try {
  settle_off_values(params);
  if (!vocab_size) {
    params.draft_logits.clear();
    params.draft_acceptance_threshold.reset();
  }
  validate(params, vocab_size.value_or(std::numeric_limits<int>::max()));
  if (params.max_tokens && params.min_tokens > *params.max_tokens) {
    refuse(fmt::format("min_tokens must be at most max_tokens, {}; got {}", *params.max_tokens,
                       params.min_tokens));
  }
  // Any tokenizer shows whether a schema or a tool is well formed.
  const Tokenizer bytes = Tokenizer::of_bytes();
  EngineInfo engine;
  engine.tokenizer = &bytes;
  constraint_of(params, {}, is_chat, engine);
} catch (const RequestError& error) {
  throw InputError(error.what());
}

std::vector<std::string> split_number_list(std::string text) {
  std::ranges::replace_if(
      text, [](char letter) { return letter == ',' || letter == '[' || letter == ']'; }, ' ');
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), std::istream_iterator<std::string>()};
}

}  // namespace gorgon
