#pragma once

#include <cstdint>

namespace gorgon {

using TokenId = int32_t;
enum class SlotId : int32_t {};  // A running sequence's place in the device's SlotTable.
enum class PageId : int32_t {};  // kPageTokens positions of KV, in every layer and on every rank.

inline constexpr TokenId kNoToken = -1;

inline constexpr int kPageTokens = 16;
inline constexpr int kMaxSeqLen = 1 << 24;
inline constexpr int kMaxTreeNodes = 64;  // The root and 63 drafts.
inline constexpr int kMaxDraftDepth = 7;
inline constexpr int kMaxStepTokens = kMaxDraftDepth + 1;  // The most that one tree can yield.

template <class Integer>
constexpr Integer ceil_div(Integer value, Integer unit) {
  return (value + unit - 1) / unit;
}

template <class Integer>
constexpr Integer round_up(Integer value, Integer unit) {
  return ceil_div(value, unit) * unit;
}

// The half-open interval [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  constexpr int size() const { return end - begin; }
  constexpr bool contains(int index) const { return index >= begin && index < end; }
  friend constexpr bool operator==(Range, Range) = default;
};

// Part `part` of `total` items dealt into `parts` runs whose starts are multiples of `unit`.
// Earlier parts are never smaller than later ones, and late ones may be empty.
constexpr Range split_range(int total, int unit, int parts, int part) {
  const int units = ceil_div(total, unit);
  const auto start = [&](int index) {
    const int extra = index < units % parts ? index : units % parts;
    const int item = (units / parts * index + extra) * unit;
    return item < total ? item : total;
  };
  return {start(part), start(part + 1)};
}

}  // namespace gorgon
