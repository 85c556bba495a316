#include "coordinator/guidance/guide.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "coordinator/text/grammar/forced_tokens.h"
#include "coordinator/text/work_limit.h"

namespace gorgon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kSecondsAllowed = 2;  // For one walk.
constexpr int kMostSpellings = 128;    // Where a mask allows more tokens, nothing much is forced.

// How a free value of JSON ends. The next key, or the end, is often forced from there on.
constexpr auto kClosers =
    std::to_array<const char*>({"\",", ",", "\"],", "\"},", "],", "},", "\"}", "}", "\"]}", "]}"});
constexpr std::string_view kCloserStarts = "\",]}";
// To get past a value that cannot end yet, such as a number, a date or one of an enum.
constexpr std::string_view kValueBytes = "1023456789-:abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_ ";
constexpr int kLongestFixedValue = 24;

void allow(std::span<uint32_t> mask, TokenId token) { mask[token / 32] |= 1U << token % 32; }
void forbid(std::span<uint32_t> mask, TokenId token) { mask[token / 32] &= ~(1U << token % 32); }

}  // namespace

Guide::Guide(const grammar::Grammar& grammar, Tokenizer tokenizer, std::vector<TokenId> end_tokens,
             TokenId usual_end, int vocab_size)
    : matcher_(grammar),
      tokenizer_(std::move(tokenizer)),
      end_tokens_(std::move(end_tokens)),
      usual_end_(usual_end),
      vocab_size_(vocab_size),
      words_each_(mask_words(vocab_size)) {}

void Guide::walk(const WalkOrder& order) {
  if (!masks_.failure.empty()) return;
  masks_.words.clear();
  masks_.digests.clear();
  masks_.forced_runs.clear();
  masks_.forced_rest.clear();
  try {
    const WorkLimit limit(kSecondsAllowed);
    const Clock::time_point start = Clock::now();
    for (const TokenId token : order.new_tokens) {
      if (!matcher_.accept(token)) throw std::runtime_error("it rejects a token that it allowed");
    }
    masks_.node_masks = {add_mask()};
    masks_.root_seconds = std::chrono::duration<double>(Clock::now() - start).count();
    if (order.finds_rest) masks_.forced_rest = find_rest(order.deadline);
    if (!masks_.forced_rest.empty()) return;
    if (order.finds_forced && !order.is_chain) find_forced();
    walk_draft(order);
  } catch (const std::exception& error) {
    masks_.failure = error.what();
  }
}

// Goes best first, so that a deadline costs only the least likely drafts.
void Guide::walk_draft(const WalkOrder& order) {
  masks_.node_masks.resize(order.draft.size() + 1, kUnreachable);
  std::vector<TokenId> place;  // The drafts that the matcher has accepted.
  for (size_t index = 0; index < order.draft.size() && Clock::now() < order.deadline; ++index) {
    const auto [token, parent] = order.draft[index];
    const int32_t above = masks_.node_masks[parent];
    // Nothing follows an end token, and its parent draws it in any case.
    if (above == kUnreachable || std::ranges::binary_search(end_tokens_, token)) continue;
    if (!mask_allows(&masks_.words[above * words_each_], token)) continue;

    std::vector<TokenId> path{token};
    for (int node = parent; node != 0; node = order.draft[node - 1].parent)
      path.push_back(order.draft[node - 1].token);
    std::ranges::reverse(path);
    const auto shared = std::ranges::mismatch(place, path).in1;
    matcher_.undo(static_cast<int>(place.end() - shared));
    place.erase(shared, place.end());
    while (place.size() < path.size() && matcher_.accept(path[place.size()]))
      place.push_back(path[place.size()]);
    if (place.size() == path.size()) masks_.node_masks[index + 1] = add_mask();
  }
  if (order.finds_forced && order.is_chain && place.size() == order.draft.size()) find_forced();
  matcher_.undo(static_cast<int>(place.size()));
}

int32_t Guide::add_mask() {
  masks_.words.resize(masks_.words.size() + words_each_);
  const std::span<uint32_t> mask = std::span(masks_.words).last(words_each_);
  matcher_.fill(mask);
  keep_usual_spelling(mask);
  allow_ends(mask);
  const std::string_view bytes(reinterpret_cast<const char*>(mask.data()), mask.size_bytes());
  masks_.digests.push_back(std::hash<std::string_view>()(bytes));
  return static_cast<int32_t>(masks_.digests.size()) - 1;
}

// A model that would rather write something else spells forced text out in odd pieces. It has never read
// those, and no draft foresees them.
void Guide::keep_usual_spelling(std::span<uint32_t> mask) {
  size_t longest = 0;
  int allowed = 0;
  for (size_t word = 0; word < mask.size(); ++word) {
    for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
      if (++allowed > kMostSpellings) return;
      const auto token = static_cast<TokenId>(32 * word + std::countr_zero(bits));
      longest = std::max(longest, tokenizer_.token_bytes(token).size());
    }
  }
  if (allowed < 2) return;
  const std::string text = matcher_.forced_text();
  // A token that reaches past the text may be the usual one.
  if (longest > text.size()) return;
  const ForcedRun run = run_of(text);
  const TokenId usual = run.tokens[0];
  if (run.length == 0 || !mask_allows(mask.data(), usual)) return;
  std::ranges::fill(mask, 0);
  allow(mask, usual);
}

void Guide::allow_ends(std::span<uint32_t> mask) const {
  for (const TokenId token : end_tokens_) forbid(mask, token);
  if (!matcher_.may_end()) return;
  const bool has_one_end = usual_end_ != kNoToken && std::ranges::none_of(mask, std::identity());
  for (const TokenId token : has_one_end ? std::span(&usual_end_, 1) : std::span(end_tokens_))
    allow(mask, token);
}

// kNoToken, unless the mask allows exactly one.
TokenId Guide::only_token(int32_t mask) const {
  const std::span words = std::span(masks_.words).subspan(mask * words_each_, words_each_);
  const auto first = std::ranges::find_if(words, std::identity());
  if (first == words.end() || !std::has_single_bit(*first) ||
      std::any_of(first + 1, words.end(), std::identity()))
    return kNoToken;
  return static_cast<TokenId>(32 * (first - words.begin()) + std::countr_zero(*first));
}

bool Guide::forced_text_may_end() {
  const std::string text = matcher_.forced_text();
  const bool moved = !text.empty() && matcher_.accept(text);
  const bool may_end = matcher_.may_end();
  matcher_.undo(moved ? 1 : 0);
  return may_end;
}

std::vector<TokenId> Guide::find_rest(Clock::time_point deadline) {
  TokenId token = only_token(0);
  // Most forced text is a key, whose masks would be made in vain.
  if (token == kNoToken || !forced_text_may_end()) return {};
  const auto ends = [&] { return std::ranges::binary_search(end_tokens_, token); };
  std::vector<TokenId> rest;
  while (token != kNoToken && !ends() && rest.size() < kMaxForcedTokens && Clock::now() < deadline &&
         matcher_.accept(token)) {
    rest.push_back(token);
    token = only_token(add_mask());
  }
  matcher_.undo(static_cast<int>(rest.size()));
  if (!ends()) return {};
  rest.push_back(token);
  return rest;
}

void Guide::find_forced() {
  int moves = 0;
  int tokens = 0;
  for (std::string text = matcher_.forced_text();;) {
    const ForcedRun run = run_of(text);
    if (run.length == 0 && !masks_.forced_runs.empty()) break;
    masks_.forced_runs.push_back(run);
    tokens += run.length;
    // This step cannot get past any more.
    if (tokens > kMaxStepTokens || masks_.forced_runs.size() == kMaxForcedRuns) break;
    if (!text.empty() && matcher_.accept(text)) ++moves;
    moves += finish_value();
    text = text_after_value();
  }
  matcher_.undo(moves);
}

// Moves on by some bytes until a closer may come, and returns how many.
int Guide::finish_value() {
  const auto accepts = [&](char byte) { return matcher_.accept(std::string(1, byte)); };
  for (int moves = 0;; ++moves) {
    if (std::ranges::any_of(kCloserStarts, accepts)) {
      matcher_.undo(1);
      return moves;
    }
    if (moves == kLongestFixedValue || !std::ranges::any_of(kValueBytes, accepts)) return moves;
  }
}

// The closer after which the most is forced, with that text.
std::string Guide::text_after_value() {
  std::string longest;
  for (const std::string closer : kClosers) {
    if (!matcher_.accept(closer)) continue;
    const std::string forced = matcher_.forced_text();
    if ((!forced.empty() || matcher_.may_end()) && closer.size() + forced.size() > longest.size())
      longest = closer + forced;
    matcher_.undo(1);
  }
  return longest;
}

ForcedRun Guide::run_of(const std::string& text) const {
  ForcedRun run;
  for (const TokenId token : grammar::usual_tokens(tokenizer_, vocab_size_, text))
    run.tokens[run.length++] = token;
  return run;
}

}  // namespace gorgon
