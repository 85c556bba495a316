#include "coordinator/text/regex.h"

#include <fmt/core.h>
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "core/errors.h"

namespace gorgon {
namespace {

template <auto kFree>
struct Freer {
  void operator()(auto* pointer) const { kFree(pointer); }
};

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// PCRE2 counts U+180E as \s. Unicode does not, nor does the engine that tokenizers are trained with.
std::string with_unicode_spaces(std::string_view pattern) {
  constexpr std::string_view kSpaces = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    pattern.remove_prefix(item.size());
    if (item == "[" || item == "]") in_class = item == "[";
    if (item == "\\s") {
      result += in_class ? std::string(kSpaces) : fmt::format("[{}]", kSpaces);
    } else if (item == "\\S" && !in_class) {
      result += fmt::format("[^{}]", kSpaces);
    } else {
      result += item;
    }
  }
  return result;
}

// Sane patterns backtrack over the text a few times at most.
uint32_t match_limit(size_t text_size) {
  return static_cast<uint32_t>(std::min<size_t>(100'000 + 16 * text_size, UINT32_MAX));
}

class Search {
 public:
  explicit Search(std::string_view text) : text_(text) {
    if (!match_ || !context_) throw std::bad_alloc();
    pcre2_set_match_limit(context_.get(), match_limit(text.size()));
  }

  // The start and end of the first match from `start` on, or null.
  const PCRE2_SIZE* find(const pcre2_code& code, size_t start, uint32_t options) const {
    // Without NO_UTF_CHECK, every call would check the rest of the text again.
    const int status = pcre2_match(&code, reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), start,
                                   PCRE2_NO_UTF_CHECK | options, match_.get(), context_.get());
    if (status == PCRE2_ERROR_NOMATCH) return nullptr;
    if (status < 0) {
      throw RequestError(
          ErrorCode::InvalidArgument,
          "a pattern of the tokenizer or the schema fails on this text: " + error_text(status));
    }
    return pcre2_get_ovector_pointer(match_.get());
  }

 private:
  std::string_view text_;
  std::unique_ptr<pcre2_match_data, Freer<pcre2_match_data_free>> match_{pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Freer<pcre2_match_context_free>> context_{
      pcre2_match_context_create(nullptr)};
};

}  // namespace

struct Regex::Compiled {
  Compiled(const std::string& pattern, uint32_t options) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                             options | PCRE2_UTF, &error, &offset, nullptr));
    if (!code) throw InputError("is not a valid regular expression: " + error_text(error));
    pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE);  // Where this fails, matching is only slower.
  }

  std::unique_ptr<pcre2_code, Freer<pcre2_code_free>> code;
};

Regex::Regex(const std::string& pattern)
    : compiled_(std::make_shared<Compiled>(with_unicode_spaces(pattern),
                                           PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | PCRE2_MULTILINE)) {}

Regex Regex::literal(const std::string& text) {
  Regex regex;
  regex.compiled_ = std::make_shared<Compiled>(text, PCRE2_LITERAL);
  return regex;
}

void Regex::partition(std::string_view text, const std::function<void(std::string_view, bool)>& visit) const {
  const Search search(text);
  size_t done = 0;
  while (done < text.size()) {
    const PCRE2_SIZE* bounds = search.find(*compiled_->code, done, PCRE2_NOTEMPTY);
    if (bounds == nullptr) break;
    if (bounds[0] < done || bounds[1] <= bounds[0]) break;  // Only \K can do this.
    if (bounds[0] > done) visit(text.substr(done, bounds[0] - done), false);
    visit(text.substr(bounds[0], bounds[1] - bounds[0]), true);
    done = bounds[1];
  }
  if (done < text.size()) visit(text.substr(done), false);
}

bool Regex::is_found_in(std::string_view text) const {
  return Search(text).find(*compiled_->code, 0, 0) != nullptr;
}

}  // namespace gorgon
