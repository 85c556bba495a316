#include "coordinator/scheduler/page_pool.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>

namespace gorgon {

PagePool::Key::Key(const PageContent& content)
    : before(content.before), salt(content.salt), window(content.window) {
  std::ranges::copy(content.tokens, tokens.begin());
}

size_t PagePool::KeyHash::operator()(const Key& key) const {
  const std::hash<std::string_view> hash;
  return hash({reinterpret_cast<const char*>(key.tokens.data()), sizeof key.tokens}) ^ hash(key.salt) ^
         static_cast<size_t>(key.before) ^ static_cast<size_t>(key.window.size) << 16U ^
         static_cast<size_t>(key.window.sinks) << 40U;
}

PagePool::PagePool(int page_count) : records_(page_count) {
  for (int page = page_count - 1; page >= 0; --page) free_.push_back(PageId{page});
}

PageCounts PagePool::counts() const {
  return {.total = static_cast<int>(records_.size()),
          .free = static_cast<int>(free_.size()),
          .cached = static_cast<int>(evictable_.size()),
          .referenced = referenced_};
}

PageId PagePool::allocate() {
  if (available() == 0) throw std::logic_error("No KV page is available");
  if (free_.empty()) evict_oldest();
  const PageId page = free_.back();
  free_.pop_back();
  record(page).references = 1;
  ++referenced_;
  return page;
}

void PagePool::retain(PageId page) {
  Record& entry = record(page);
  if (entry.references++ > 0) return;
  evictable_.erase(entry.in_line);
  ++referenced_;
}

void PagePool::release(PageId page) {
  Record& entry = record(page);
  if (entry.references == 0) throw std::logic_error("A KV page was released twice");
  if (--entry.references > 0) return;
  --referenced_;
  if (entry.key) {
    entry.in_line = evictable_.insert(evictable_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<CachedPage> PagePool::find(const PageContent& content) const {
  const auto hit = cache_.find(Key(content));
  if (hit == cache_.end()) return std::nullopt;
  return hit->second;
}

PrefixId PagePool::publish(PageId page, const PageContent& content) {
  Record& entry = record(page);
  if (entry.key) return cache_.at(*entry.key).prefix;
  const auto [place, is_new] = cache_.try_emplace(Key(content), CachedPage{page, new_prefix()});
  if (is_new) entry.key = place->first;
  return place->second.prefix;
}

void PagePool::withdraw(PageId page) {
  Record& entry = record(page);
  if (entry.key) cache_.erase(*entry.key);
  entry.key.reset();
}

void PagePool::clear_cache() {
  while (!evictable_.empty()) evict_oldest();
  for (Record& entry : records_) entry.key.reset();
  cache_.clear();
  // Running sequences go on publishing under their old prefixes, which nothing can reach any more.
  empty_prefix_ = new_prefix();
}

void PagePool::evict_oldest() {
  const PageId page = evictable_.front();
  evictable_.pop_front();
  withdraw(page);
  free_.push_back(page);
}

}  // namespace gorgon
