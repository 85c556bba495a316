#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "coordinator/text/grammar/rule.h"
#include "coordinator/text/tokenizer/tokenizer.h"

// All that is used of xgrammar. Failures are std::runtime_errors, among them a WorkLimit's.
namespace gorgon::grammar {

// Special tokens that are text to a grammar, since tool calls and reasoning are made of them.
bool is_marker(std::string_view token_text);

// A tokenizer's tokens, sorted for matching. Other special tokens than markers match nothing.
class Vocabulary {
 public:
  Vocabulary(const Tokenizer& tokenizer, int model_vocab_size);

 private:
  friend class Grammar;
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

// A rule, compiled for a vocabulary. Immutable, so thread-safe; copies are cheap.
class Grammar {
 public:
  Grammar(const Rule& rule, const Vocabulary& vocabulary);

  size_t bytes() const;

 private:
  friend class Matcher;
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

// A place in a grammar. It knows nothing of end tokens. After an exception it is of no further use.
class Matcher {
 public:
  explicit Matcher(const Grammar& grammar);
  Matcher(const Matcher& other);
  ~Matcher();

  // These two move on and return true, or stay. undo() takes back moves.
  bool accept(TokenId token);
  bool accept(const std::string& text);
  void undo(int moves);

  // Sets bit `t % 32` of word `t / 32` for each token t that may come next, and clears the others.
  void fill(std::span<uint32_t> mask);

  bool may_end() const;

  // The text that must come next.
  std::string forced_text();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gorgon::grammar
