#pragma once

#include <functional>
#include <list>
#include <string>
#include <string_view>

namespace gorgon::openai {

// JSON text whose long lists are made only as it is read. Token scores are ten times as large in JSON as in
// an Update, and a hundred times in a JSON tree.
class JsonText {
 public:
  using ItemWriter = std::function<void(size_t index, JsonText& item)>;

  JsonText& operator<<(std::string_view json);
  JsonText& operator<<(JsonText later);
  JsonText& integer(int64_t value);
  JsonText& real(double value);
  JsonText& quoted(std::string_view text);

  // Items with commas between them. `write` is called later, for each index in turn.
  JsonText& items(size_t count, ItemWriter write);

  bool empty() const { return parts_.empty() && tail_.empty(); }

  // Takes from the front: about this many bytes, or all that is left.
  std::string take(size_t bytes);

 private:
  // Text, and then items.
  struct Part {
    std::string text;
    size_t next = 0;
    size_t count = 0;
    ItemWriter write;
  };

  std::list<Part> parts_;
  std::string tail_;
};

}  // namespace gorgon::openai
