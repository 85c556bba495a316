#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "coordinator/engine_stats.h"
#include "core/attention_window.h"

namespace gorgon {

// Names a run of whole pages of tokens that starts at position 0. Never reused, so equal ids mean equal
// tokens.
enum class PrefixId : uint64_t {};

using PageTokens = std::span<const TokenId, kPageTokens>;

// All that a page's KV depends on.
struct PageContent {
  PrefixId before{};
  PageTokens tokens;
  std::string_view salt;  // The request's cache_salt, on a first page; later ones have it through `before`.
  AttentionWindow window = {};
};

struct CachedPage {
  PageId page{};
  PrefixId prefix{};  // Up to and including this page.
};

// Page ids, their reference counts and the prefix cache. It holds no bytes.
class PagePool {
 public:
  explicit PagePool(int page_count);

  // Free pages, and those that only the cache holds.
  int available() const { return static_cast<int>(free_.size() + evictable_.size()); }
  PageCounts counts() const;

  // Needs available() > 0. Takes the cache's least recently used page if none is free.
  PageId allocate();
  void retain(PageId page);
  void release(PageId page);
  bool is_shared(PageId page) const { return record(page).references > 1; }

  PrefixId empty_prefix() const { return empty_prefix_; }
  std::optional<CachedPage> find(const PageContent& content) const;

  // Offers a referenced, full page to the cache. Returns the prefix that ends with it.
  PrefixId publish(PageId page, const PageContent& content);

  // Takes a referenced page out of the cache, so that it may be written.
  void withdraw(PageId page);

  void clear_cache();

 private:
  struct Key {
    PrefixId before{};
    std::array<TokenId, kPageTokens> tokens{};
    std::string salt;
    AttentionWindow window;

    explicit Key(const PageContent& content);
    bool operator==(const Key&) const = default;
  };

  struct KeyHash {
    size_t operator()(const Key& key) const;
  };

  struct Record {
    int references = 0;
    std::optional<Key> key;               // Set while the page is in the cache.
    std::list<PageId>::iterator in_line;  // In evictable_, while it is cached and unreferenced.
  };

  Record& record(PageId page) { return records_[static_cast<size_t>(page)]; }
  const Record& record(PageId page) const { return records_[static_cast<size_t>(page)]; }
  PrefixId new_prefix() { return PrefixId{++prefix_count_}; }
  void evict_oldest();

  std::vector<Record> records_;
  std::vector<PageId> free_;
  std::list<PageId> evictable_;  // Least recently used first.
  std::unordered_map<Key, CachedPage, KeyHash> cache_;
  int referenced_ = 0;
  uint64_t prefix_count_ = 0;
  PrefixId empty_prefix_{};
};

}  // namespace gorgon
