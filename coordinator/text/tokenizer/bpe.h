#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/ids.h"

namespace gorgon {

struct StringHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>{}(text); }
};

// Can be searched with a string_view.
template <class Value>
using StringMap = std::unordered_map<std::string, Value, StringHash, std::equal_to<>>;

// Byte-pair encoding: a word starts as single symbols, and the neighbours of lowest rank merge first.
class Bpe {
 public:
  struct Options {
    bool byte_level = false;         // Symbols start as bytes rather than characters.
    bool whole_words_first = false;  // A word that is in the vocabulary is taken as it is.
    bool fuse_unknown = false;       // One unknown token stands for a whole run.
    std::optional<TokenId> unknown;  // Without it, an unknown symbol is dropped, as in `tokenizers`.
    std::unordered_map<char, TokenId> byte_fallback;  // Spells out an unknown character.
  };

  Options options;

  void add_piece(std::string piece, TokenId token);
  std::optional<TokenId> find(std::string_view piece) const;

  // Does nothing, and returns false, unless both parts and the whole are pieces.
  bool add_merge(std::string_view left, std::string_view right, int rank);

  // Appends the word's tokens, in O(n log n).
  void encode(std::string_view word, std::vector<TokenId>& tokens) const;

 private:
  struct Merge {
    int rank;
    TokenId result;
  };

  std::vector<TokenId> split_into_symbols(std::string_view word) const;
  const Merge* find_merge(TokenId left, TokenId right) const;

  StringMap<TokenId> pieces_;
  std::unordered_map<uint64_t, Merge> merges_;
};

}  // namespace gorgon
