#include "coordinator/text/templates/jinja_values.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

using jinja::func_args;
using jinja::is_val;
using jinja::mk_val;
using jinja::value;

bool is_python_space(char32_t code) { return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F); }
bool is_text(const value& item) { return is_val<jinja::value_string>(item); }
bool is_list(const value& item) { return is_val<jinja::value_array>(item); }
bool is_object(const value& item) { return is_val<jinja::value_object>(item); }
bool is_given(const value& item) { return item && !item->is_undefined() && !item->is_none(); }
bool starts_character(char byte) { return (byte & 0xC0) != 0x80; }

void check_size(const std::string& text) {
  if (text.size() > kMaxTemplateBytes) throw std::runtime_error("it makes a text of over 64 MiB");
}

template <class Visit>
void for_characters(std::string_view text, Visit visit) {
  while (!text.empty()) {
    const utf8::Character next = utf8::first(text);
    visit(next.code, text.substr(0, next.length));
    text.remove_prefix(next.length);
  }
}

std::string float_text(double number) {
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// How json.dumps() or repr() writes values.
struct Notation {
  bool python = false;
  bool ascii = false;
  bool sorted = false;
  std::optional<std::string> indent = {};
  std::string comma = ", ";
  std::string colon = ": ";

  void quote(const std::string& text, std::string& out) const {
    const char mark =
        python && (text.find('\'') == std::string::npos || text.find('"') != std::string::npos) ? '\'' : '"';
    const std::string_view named = python ? "\\\n\r\t" : "\\\n\r\t\b\f";
    out += mark;
    for_characters(text, [&](char32_t code, std::string_view bytes) {
      const uint32_t number = code;
      if (bytes[0] == mark) {
        out += {'\\', mark};
      } else if (const size_t at = named.find(bytes[0]); at != std::string_view::npos) {
        out += {'\\', "\\nrtbf"[at]};
      } else if (python && (code < 0x20 || (code >= 0x7F && code <= 0xA0))) {
        out += fmt::format("\\x{:02x}", number);
      } else if (ascii && code > 0xFFFF) {
        out += fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (number >> 10U), 0xDC00 + (number & 0x3FFU));
      } else if (code < 0x20 || (ascii && code > 0x7E) || (python && code != ' ' && utf8::is_space(code))) {
        out += fmt::format("\\u{:04x}", number);
      } else {
        out += bytes;
      }
    });
    out += mark;
  }

  template <class Items, class Write>
  void write_all(const Items& items, const char* brackets, int depth, std::string& out,
                 Write write_one) const {
    const auto new_line = [&](int level) {
      if (!indent || items.empty()) return;
      out += '\n';
      while (level-- > 0) out += *indent;
    };
    out += brackets[0];
    for (const auto& item : items) {
      if (&item != &items.front()) out += comma;
      new_line(depth + 1);
      write_one(item);
      check_size(out);
    }
    new_line(depth);
    out += brackets[1];
  }

  void write(const value& item, std::string& out, int depth = 0) const {
    if (is_text(item)) return quote(item->val_str.str(), out);
    if (is_list(item)) {
      return write_all(item->as_array(), python && item->is_immutable() ? "()" : "[]", depth, out,
                       [&](const value& part) { write(part, out, depth + 1); });
    }
    if (is_object(item)) {
      auto members = item->as_ordered_object();
      if (sorted) std::ranges::sort(members, {}, [](const auto& member) { return text_of(member.first); });
      return write_all(members, "{}", depth, out, [&](const auto& member) {
        write(python ? member.first : text_value(text_of(member.first)), out);
        out += colon;
        write(member.second, out, depth + 1);
      });
    }
    if (item->is_undefined() && !python) throw std::runtime_error("tojson got an undefined value");
    if (!python && item->is_none()) {
      out += "null";
    } else if (!python && is_val<jinja::value_bool>(item)) {
      out += item->as_bool() ? "true" : "false";
    } else {
      out += text_of(item);
    }
  }
};

value to_json(const value& input, const func_args& args) {
  Notation json{.ascii = args.get_kwarg_or_pos("ensure_ascii", 0)->as_bool(),
                .sorted = args.get_kwarg_or_pos("sort_keys", 3)->as_bool()};
  if (const value indent = args.get_kwarg_or_pos("indent", 1); is_given(indent)) {
    json.indent =
        is_text(indent) ? text_of(indent) : std::string(std::clamp<int64_t>(indent->as_int(), 0, 256), ' ');
    json.comma = ",";
  }
  if (const value separators = args.get_kwarg_or_pos("separators", 2); is_given(separators)) {
    json.comma = text_of(separators->at(0));
    json.colon = text_of(separators->at(1));
  }
  std::string text;
  json.write(input, text);
  return text_value(text);
}

value stripped(const std::string& whole, const value& set, bool start, bool end) {
  const std::string characters = text_of(set);
  std::string_view text = whole;
  const auto goes = [&](char32_t code, std::string_view bytes) {
    return is_given(set) ? characters.find(bytes) != std::string::npos : is_python_space(code);
  };
  while (start && !text.empty()) {
    const auto [code, length] = utf8::first(text);
    if (!goes(code, text.substr(0, length))) break;
    text.remove_prefix(length);
  }
  while (end && !text.empty()) {
    const auto [code, length] = utf8::last(text);
    if (!goes(code, text.substr(text.size() - length))) break;
    text.remove_suffix(length);
  }
  return text_value(std::string(text));
}

value split(const std::string& whole, const func_args& args) {
  const value separator = args.get_kwarg_or_pos("sep", 0);
  const value most = args.get_kwarg_or_pos("maxsplit", 1);
  const std::string mark = text_of(separator);
  if (is_given(separator) && mark.empty()) throw std::runtime_error("split() got an empty separator");
  std::vector<value> parts;
  std::string_view text = whole;
  for (int64_t left = is_given(most) ? most->as_int() : -1;; --left) {
    if (!is_given(separator)) text = utf8::trim_start(text, is_python_space);
    if (!is_given(separator) && text.empty()) break;
    size_t end =
        is_given(separator) ? text.find(mark) : text.size() - utf8::trim_start(text, [](char32_t code) {
                                                                return !is_python_space(code);
                                                              }).size();
    if (left == 0) end = text.size();
    parts.push_back(text_value(std::string(text.substr(0, end))));
    if (parts.size() > kMaxTemplateItems) throw std::runtime_error("split() gives too many parts");
    if (end >= text.size()) break;
    text.remove_prefix(end + (is_given(separator) ? mark.size() : 0));
  }
  return mk_val<jinja::value_array>(parts);
}

value replaced(const std::string& text, const func_args& args) {
  const std::string old = text_of(args.get_pos(0));
  const std::string fresh = text_of(args.get_pos(1));
  const value most = args.get_kwarg_or_pos("count", 2);
  if (old.empty()) throw std::runtime_error("replace() of an empty text is not supported");
  std::string out;
  size_t done = 0;
  for (int64_t left = is_given(most) ? most->as_int() : -1; left != 0; --left) {
    const size_t at = text.find(old, done);
    if (at == std::string::npos) break;
    out.append(text, done, at - done).append(fresh);
    check_size(out);
    done = at + old.size();
  }
  return text_value(out.append(text, done));
}

// The first `upper` characters in upper case, and the others in lower.
value recased(const std::string& text, size_t upper) {
  std::string out;
  size_t index = 0;
  for_characters(text, [&](char32_t code, std::string_view /*bytes*/) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    const auto changed = (index++ < upper ? utf8proc_toupper : utf8proc_tolower)(static_cast<int32_t>(code));
    out.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(changed, bytes.data()));
  });
  return text_value(out);
}

value joined(const value& list, const std::string& separator, const value& attribute) {
  std::string out;
  bool first = true;
  for (const value& item : items_of(list)) {
    if (!std::exchange(first, false)) out += separator;
    out += text_of(is_given(attribute) ? item->at(attribute) : item);
    check_size(out);
  }
  return text_value(out);
}

value sort_key(const value& item, const func_args& args) {
  return is_text(item) && !args.get_kwarg_or_pos("case_sensitive", 0)->as_bool() ? recased(text_of(item), 0)
                                                                                 : item;
}

value unique_items(const value& list, const func_args& args) {
  const value attribute = args.get_kwarg_or_pos("attribute", 1);
  const auto seen = mk_val<jinja::value_object>();
  const auto kept = mk_val<jinja::value_array>();
  for (const value& item : items_of(list)) {
    const value key = sort_key(is_given(attribute) ? item->at(attribute) : item, args);
    if (seen->has_key(key)) continue;
    seen->insert(key, item);
    kept->push_back(item);
  }
  return kept;
}

value sorted_pairs(const value& object, const func_args& args) {
  const bool by_value = text_of(args.get_kwarg_or_pos("by", 1)) == "value";
  const auto order = args.get_kwarg_or_pos("reverse", 2)->as_bool() ? jinja::gt : jinja::lt;
  std::vector<value> pairs;
  for (const auto& member : object->as_ordered_object()) pairs.push_back(mk_val<jinja::value_tuple>(member));
  std::ranges::stable_sort(
      pairs, [&](const value& left, const value& right) { return jinja::value_compare(left, right, order); },
      [&](const value& pair) { return sort_key(pair->at(by_value ? 1 : 0), args); });
  return mk_val<jinja::value_array>(pairs);
}

// Those that are both filters and methods.
value text_function(const std::string& name, const value& input, const func_args& args) {
  if (name == "upper") return recased(text_of(input), SIZE_MAX);
  if (name == "lower") return recased(text_of(input), 0);
  if (name == "capitalize") return recased(text_of(input), 1);
  if (name == "replace") return replaced(text_of(input), args);
  return nullptr;
}

}  // namespace

value text_value(const std::string& text) {
  check_size(text);
  return mk_val<jinja::value_string>(text);
}

std::string text_of(const value& item) {
  if (item->is_undefined()) return {};
  if (is_val<jinja::value_float>(item)) return float_text(item->as_float());
  // Some of the engine's functions cut characters in two.
  if (!is_list(item) && !is_object(item)) return utf8::repair(item->as_string().str());
  std::string text;
  Notation{.python = true}.write(item, text);
  return text;
}

std::vector<value> items_of(const value& item) {
  std::vector<value> items;
  if (is_object(item)) {
    for (const auto& [key, member] : item->as_ordered_object()) items.push_back(key);
  } else if (is_text(item)) {
    if (item->val_str.length() > kMaxTemplateItems)
      throw std::runtime_error("it loops over a very long text");
    for_characters(text_of(item), [&](char32_t, std::string_view bytes) {
      items.push_back(text_value(std::string(bytes)));
    });
  } else if (!item->is_undefined()) {
    items = item->as_array();
  }
  return items;
}

value mended_filter(const std::string& name, const value& input, const func_args& args) {
  if (name == "tojson") return to_json(input, args);
  if (name == "trim") return stripped(text_of(input), args.get_kwarg_or_pos("chars", 0), true, true);
  if (name == "string" || name == "safe") return text_value(text_of(input));
  if (name == "join")
    return joined(input, text_of(args.get_kwarg_or_pos("d", 0)), args.get_kwarg_or_pos("attribute", 1));
  if (name == "list") return mk_val<jinja::value_array>(items_of(input));
  if (name == "default" || name == "d") {
    const bool missing =
        args.get_kwarg_or_pos("boolean", 1)->as_bool() ? !input->as_bool() : input->is_undefined();
    return !missing ? input : args.count() == 0 ? text_value("") : args.get_kwarg_or_pos("default_value", 0);
  }
  if ((name == "length" || name == "count") && is_text(input))
    return mk_val<jinja::value_int>(std::ranges::count_if(text_of(input), starts_character));
  if (name == "unique") return unique_items(input, args);
  if (name == "dictsort" && is_object(input)) return sorted_pairs(input, args);
  return text_function(name, input, args);
}

value mended_method(const std::string& name, const value& object, const func_args& args) {
  if (is_list(object) && (name == "append" || name == "pop"))
    throw std::runtime_error(fmt::format("{}() changes a list, which Transformers forbids too", name));
  if (!is_text(object)) return nullptr;
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return stripped(text_of(object), args.get_kwarg_or_pos("chars", 0), name[0] != 'r', name[0] != 'l');
  if (name == "split") return split(text_of(object), args);
  if (name == "join") return joined(args.get_pos(0), text_of(object), nullptr);
  if (name == "startswith" || name == "endswith") {
    const std::string text = text_of(object);
    const value given = args.get_pos(0);
    return mk_val<jinja::value_bool>(
        std::ranges::any_of(is_list(given) ? given->as_array() : std::vector{given}, [&](const value& part) {
          return name[0] == 's' ? text.starts_with(text_of(part)) : text.ends_with(text_of(part));
        }));
  }
  return text_function(name, object, args);
}

value slice_of(const value& sequence, const value& start, const value& stop, const value& step) {
  const bool of_text = is_text(sequence);
  const std::string text = of_text ? text_of(sequence) : "";
  std::vector<uint32_t> offsets;  // Of the characters, and of the end.
  for (uint32_t at = 0; at <= text.size(); ++at) {
    if (starts_character(text[at])) offsets.push_back(at);
  }
  const int64_t size = of_text ? std::ssize(offsets) - 1 : std::ssize(sequence->as_array());
  const int64_t stride = is_given(step) ? std::clamp(step->as_int(), -size - 1, size + 1) : 1;
  if (stride == 0) throw std::runtime_error("a slice's step is 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto place = [&](const value& given, int64_t otherwise) {
    if (!is_given(given)) return otherwise;
    return std::clamp(given->as_int() + (given->as_int() < 0 ? size : 0), lowest, size + lowest);
  };
  std::string cut;
  std::vector<value> items;
  const int64_t end = place(stop, stride > 0 ? size : -1);
  for (int64_t at = place(start, stride > 0 ? 0 : size - 1); stride > 0 ? at < end : at > end; at += stride) {
    if (of_text) {
      cut.append(text, offsets[at], offsets[at + 1] - offsets[at]);
    } else {
      items.push_back(sequence->as_array()[at]);
    }
  }
  return of_text ? text_value(cut) : mk_val<jinja::value_array>(items);
}

bool are_equal(const value& left, const value& right) {
  if (left == right) return true;
  if (is_list(left) && is_list(right))
    return std::ranges::equal(left->as_array(), right->as_array(), are_equal);
  if (!is_object(left) || !is_object(right)) return *left == *right;
  return left->as_ordered_object().size() == right->as_ordered_object().size() &&
         std::ranges::all_of(left->as_ordered_object(), [&](const auto& member) {
           return right->has_key(member.first) && are_equal(member.second, right->at(member.first));
         });
}

}  // namespace gorgon
