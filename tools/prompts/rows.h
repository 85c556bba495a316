#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/json_file.h"

struct gzFile_s;

// Files of JSON objects: JSON Lines or a JSON array, gzipped or not. Everything here throws InputError.
namespace gorgon {

// A line that is not blank, or an item of an array. It is parsed only on demand, as that takes many times its
// size in memory.
struct Row {
  const char* unit = "line";  // Or "item".
  size_t number = 0;          // From 1; blank lines count.
  std::string text;

  std::string place() const { return unit + (" " + std::to_string(number)); }
  bool is_object() const { return text[text.find_first_not_of(" \t\r")] == '{'; }
  JsonField parse(const std::filesystem::path& file) const;
};

// Holds one row at a time. A byte order mark and the kind of line end make no difference.
class RowReader {
 public:
  // `keys` tells, in errors, what a row should have.
  RowReader(std::filesystem::path file, std::string keys);

  // A row need not be valid JSON, but an array's brackets and quotes must pair up.
  std::optional<Row> next();

  // Says what the file seems to be, which forms are read, and how to convert it.
  [[noreturn]] void refuse_form() const;

 private:
  int peek();
  int take();
  std::optional<Row> next_line();
  std::optional<Row> next_item();
  bool find_item();

  std::filesystem::path file_;
  std::string keys_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> stream_;
  std::string buffer_;
  size_t at_ = 0;
  std::string start_;  // The file's first bytes that are not white space.
  bool has_items_ = false;
  bool in_array_ = false;
  size_t lines_ = 0;  // That have ended.
  size_t items_ = 0;
};

// At least one row, of which one is an object.
std::vector<Row> read_rows(const std::filesystem::path& file, const std::string& keys);

// For a row that lacks `keys`. `advice` follows those that it has.
[[noreturn]] void refuse_keys(const std::filesystem::path& file, const Row& row, std::string_view keys,
                              std::string_view advice = {});

}  // namespace gorgon
