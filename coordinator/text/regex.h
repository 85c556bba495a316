#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace gorgon {

// A Unicode regular expression as tokenizer files write them. Thread-safe; copies are cheap.
class Regex {
 public:
  explicit Regex(const std::string& pattern);  // Throws InputError.
  static Regex literal(const std::string& text);

  // Cuts valid UTF-8 into non-empty parts, in order: the matches, and what lies between them.
  // Throws RequestError if the pattern needs unreasonable work on this text.
  void partition(std::string_view text,
                 const std::function<void(std::string_view part, bool is_match)>& visit) const;

  // Whether any part of valid UTF-8 matches, if only an empty one. Throws like partition().
  bool is_found_in(std::string_view text) const;

 private:
  struct Compiled;
  Regex() = default;

  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace gorgon
