#include "coordinator/api/openai/json_text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"

namespace gorgon::openai {
namespace {

template <class Number>
void append_number(std::string& text, Number value) {
  std::array<char, 32> digits{};
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

}  // namespace

JsonText& JsonText::operator<<(std::string_view json) {
  tail_ += json;
  return *this;
}

JsonText& JsonText::operator<<(JsonText later) {
  if (!later.parts_.empty()) later.parts_.front().text.insert(0, std::exchange(tail_, {}));
  parts_.splice(parts_.end(), later.parts_);
  return *this << later.tail_;
}

JsonText& JsonText::integer(int64_t value) {
  append_number(tail_, value);
  return *this;
}

JsonText& JsonText::real(double value) {
  const size_t start = tail_.size();
  append_number(tail_, value);
  return tail_.find_first_of(".e", start) == std::string::npos ? *this << ".0" : *this;
}

JsonText& JsonText::quoted(std::string_view text) {
  const auto is_plain = [](char letter) {
    return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
  };
  return std::ranges::all_of(text, is_plain) ? *this << "\"" << text << "\"" : *this << dump_json(text);
}

JsonText& JsonText::items(size_t count, ItemWriter write) {
  parts_.push_back({std::exchange(tail_, {}), 0, count, std::move(write)});
  return *this;
}

std::string JsonText::take(size_t bytes) {
  std::string taken;
  while (!parts_.empty() && taken.size() < bytes) {
    Part& part = parts_.front();
    taken += std::exchange(part.text, {});
    if (part.next == part.count) {
      parts_.pop_front();
      continue;
    }
    JsonText item;
    if (part.next > 0) item << ",";
    part.write(part.next++, item);
    part.text = std::move(item.tail_);
    parts_.splice(parts_.begin(), item.parts_);
  }
  if (parts_.empty()) taken += std::exchange(tail_, {});
  return taken;
}

}  // namespace gorgon::openai
