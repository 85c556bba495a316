#pragma once

#include <span>
#include <vector>

#include "coordinator/scheduler/page_pool.h"
#include "core/step.h"

namespace gorgon {

// The references that one sequence holds on pages, by position.
class PageTable {
 public:
  // The salt must outlive the table.
  PageTable(PagePool& pool, std::string_view cache_salt, AttentionWindow window)
      : pool_(pool), salt_(cache_salt), window_(window) {}
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;
  ~PageTable() { clear(); }

  int held() const { return static_cast<int>(pages_.size()) - dropped_.size(); }

  // Starts an empty table with the cached pages that `tokens` begin with. Returns the positions covered.
  int adopt_prefix(std::span<const TokenId> tokens);

  // Starts an empty table with the parent's pages for [0, length). Whoever writes one first copies it.
  void share(const PageTable& parent, int length);

  // How far reserve() could reach if writing starts at `begin`.
  int reach(int begin) const;

  // Makes [begin, end) writable, where end <= reach(begin). A shared page is replaced by a copy; the
  // caller inherits the reference to the copy's source.
  void reserve(int begin, int end, std::vector<PageCopy>& copies);

  // Offers the cache each full page of `tokens`, whose KV must be in place.
  void publish(std::span<const TokenId> tokens);

  // Gives up the pages that no query from this position on can see.
  void drop_behind_window(int position);

  // Adds the edits that the slot's table lacks.
  void send(SlotId slot, std::vector<PageEdit>& edits);
  void resend_all() { sent_ = 0; }

  void clear();

 private:
  int size() const { return static_cast<int>(pages_.size()); }
  bool must_copy(int index) const { return index < size() && pool_.is_shared(pages_[index]); }
  PageContent content_of(std::span<const TokenId> tokens, int index) const;

  PagePool& pool_;
  std::string_view salt_;
  AttentionWindow window_;
  std::vector<PageId> pages_;
  Range dropped_;  // Indices between the sinks and the window, whose pages were given up.
  int sent_ = 0;
  int published_ = 0;
  PrefixId prefix_{};  // Of the first published_ pages.
};

}  // namespace gorgon
