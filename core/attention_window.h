#pragma once

#include "core/ids.h"

namespace gorgon {

constexpr int pages_for(int positions) { return ceil_div(positions, kPageTokens); }

// A query at position p sees the sinks, [0, sinks), and (p - (size - sinks), p]. The pages in between are
// never read, and the scheduler may free them.
struct AttentionWindow {
  // Whole trees then lie inside the window, and no sink is ever a draft.
  static constexpr int kLeastRecent = kPageTokens;

  int32_t size = 0;  // 0: a query sees everything.
  int32_t sinks = 0;

  constexpr bool slides_at(int position) const { return size > 0 && position >= size; }
  // Apart from the sinks.
  constexpr int first_seen(int position) const {
    return slides_at(position) ? position + 1 - (size - sinks) : 0;
  }
  // Until the window slides, they are positions like any other.
  constexpr int sinks_at(int position) const { return slides_at(position) ? sinks : 0; }

  // The most pages that a sequence of this length needs at once, if it advances one row at a time.
  constexpr int working_pages(int length) const {
    const int windowed = pages_for(sinks) + pages_for(size - sinks) + 1;
    return size == 0 || pages_for(length) < windowed ? pages_for(length) : windowed;
  }

  friend constexpr bool operator==(AttentionWindow, AttentionWindow) = default;
};

}  // namespace gorgon
