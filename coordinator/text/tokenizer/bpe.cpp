#include "coordinator/text/tokenizer/bpe.h"

#include <algorithm>
#include <queue>
#include <utility>

#include "coordinator/text/utf8.h"

namespace gorgon {
namespace {

uint64_t pair_key(TokenId left, TokenId right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | static_cast<uint32_t>(right);
}

}  // namespace

void Bpe::add_piece(std::string piece, TokenId token) { pieces_[std::move(piece)] = token; }

std::optional<TokenId> Bpe::find(std::string_view piece) const {
  const auto found = pieces_.find(piece);
  return found == pieces_.end() ? std::nullopt : std::optional(found->second);
}

bool Bpe::add_merge(std::string_view left, std::string_view right, int rank) {
  const auto left_token = find(left);
  const auto right_token = find(right);
  if (!left_token || !right_token) return false;
  const auto result = find(std::string(left).append(right));
  if (!result) return false;
  merges_[pair_key(*left_token, *right_token)] = {rank, *result};
  return true;
}

const Bpe::Merge* Bpe::find_merge(TokenId left, TokenId right) const {
  const auto found = merges_.find(pair_key(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

std::vector<TokenId> Bpe::split_into_symbols(std::string_view word) const {
  const auto has_fallback = [&](char byte) { return options.byte_fallback.contains(byte); };
  std::vector<TokenId> symbols;
  symbols.reserve(word.size());
  while (!word.empty()) {
    const std::string_view symbol = word.substr(0, options.byte_level ? 1 : utf8::first(word).length);
    word.remove_prefix(symbol.size());
    if (const auto token = find(symbol)) {
      symbols.push_back(*token);
    } else if (std::all_of(symbol.begin(), symbol.end(), has_fallback)) {
      for (const char byte : symbol) symbols.push_back(options.byte_fallback.at(byte));
    } else if (options.unknown) {
      const bool fused = options.fuse_unknown && !symbols.empty() && symbols.back() == *options.unknown;
      if (!fused) symbols.push_back(*options.unknown);
    }
  }
  return symbols;
}

void Bpe::encode(std::string_view word, std::vector<TokenId>& tokens) const {
  if (const auto whole = options.whole_words_first ? find(word) : std::nullopt) {
    tokens.push_back(*whole);
    return;
  }

  // A linked list of symbols. A merge keeps the left one and empties the right one.
  std::vector<TokenId> symbols = split_into_symbols(word);
  const int count = static_cast<int>(symbols.size());
  struct Links {
    int previous;
    int next;
  };
  std::vector<Links> links(count);
  for (int i = 0; i < count; ++i) links[i] = {i - 1, i + 1};

  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || symbols[left] == kNoToken || links[left].next == count) return nullptr;
    return find_merge(symbols[left], symbols[links[left].next]);
  };
  using Candidate = std::pair<int, int>;  // The rank and the left symbol: ties go to the leftmost.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto propose = [&](int left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };

  for (int i = 0; i < count; ++i) propose(i);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // One of the two has merged since.
    const int right = links[left].next;
    symbols[left] = merge->result;
    symbols[right] = kNoToken;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }
  for (int i = 0; i < count; i = links[i].next) tokens.push_back(symbols[i]);
}

}  // namespace gorgon
