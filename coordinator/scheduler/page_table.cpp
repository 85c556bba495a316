#include "coordinator/scheduler/page_table.h"

#include <algorithm>

namespace gorgon {
namespace {

int full_pages(std::span<const TokenId> tokens) { return static_cast<int>(tokens.size()) / kPageTokens; }

}  // namespace

PageContent PageTable::content_of(std::span<const TokenId> tokens, int index) const {
  return {prefix_, tokens.subspan(static_cast<size_t>(index) * kPageTokens).first<kPageTokens>(),
          index == 0 ? salt_ : "", window_};
}

int PageTable::adopt_prefix(std::span<const TokenId> tokens) {
  prefix_ = pool_.empty_prefix();
  while (size() < full_pages(tokens)) {
    const std::optional<CachedPage> hit = pool_.find(content_of(tokens, size()));
    if (!hit) break;
    pool_.retain(hit->page);
    pages_.push_back(hit->page);
    prefix_ = hit->prefix;
  }
  published_ = size();
  return size() * kPageTokens;
}

void PageTable::share(const PageTable& parent, int length) {
  pages_.assign(parent.pages_.begin(), parent.pages_.begin() + pages_for(length));
  dropped_ = parent.dropped_;
  published_ = parent.published_;
  prefix_ = parent.prefix_;
  for (int index = 0; index < size(); ++index) {
    if (!dropped_.contains(index)) pool_.retain(pages_[index]);
  }
}

int PageTable::reach(int begin) const {
  const int spare = pool_.available() - (must_copy(begin / kPageTokens) ? 1 : 0);
  return spare < 0 ? begin : (size() + spare) * kPageTokens;
}

void PageTable::reserve(int begin, int end, std::vector<PageCopy>& copies) {
  // Only the first page can be shared: share() hands out none past a confirmed position.
  const int first = begin / kPageTokens;
  if (must_copy(first)) {
    copies.push_back({.from = pages_[first], .to = pool_.allocate()});
    pages_[first] = copies.back().to;
    sent_ = std::min(sent_, first);
  } else if (first < size()) {
    pool_.withdraw(pages_[first]);
  }
  while (size() < pages_for(end)) pages_.push_back(pool_.allocate());
}

void PageTable::publish(std::span<const TokenId> tokens) {
  for (; published_ < full_pages(tokens); ++published_) {
    prefix_ = pool_.publish(pages_[published_], content_of(tokens, published_));
  }
}

void PageTable::drop_behind_window(int position) {
  const int begin = pages_for(window_.sinks);
  const int end = window_.first_seen(position) / kPageTokens;
  if (end <= std::max(begin, dropped_.end)) return;
  for (int index = std::max(begin, dropped_.end); index < end; ++index) pool_.release(pages_[index]);
  dropped_ = {begin, end};
}

void PageTable::send(SlotId slot, std::vector<PageEdit>& edits) {
  for (; sent_ < size(); ++sent_) {
    if (!dropped_.contains(sent_)) edits.push_back({.slot = slot, .index = sent_, .page = pages_[sent_]});
  }
}

void PageTable::clear() {
  // Last page first: the cache then evicts a prefix from its end, and the rest stays reachable.
  for (int index = size() - 1; index >= 0; --index) {
    if (!dropped_.contains(index)) pool_.release(pages_[index]);
  }
  pages_.clear();
  dropped_ = {};
  sent_ = 0;
  published_ = 0;
}

}  // namespace gorgon
