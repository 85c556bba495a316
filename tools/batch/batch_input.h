#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/api/openai/body.h"
#include "tools/prompts/rows.h"

namespace gorgon {

// One of `count` jobs that deal a file's lines out in turn.
struct BatchShard {
  int index = 0;
  int count = 1;

  bool has(size_t line) const { return line % count == static_cast<size_t>(index); }
};

// A line that is not blank, or an item of an array. Exactly one of `body` and `problem` is set.
struct BatchLine {
  size_t index = 0;                // Among such lines.
  std::string place;               // "line 3", as an editor counts, or "item 3".
  std::string custom_id = "null";  // As JSON. Null if it is missing, or an earlier line has it.
  std::optional<openai::Body> body;
  std::optional<RequestError> problem;
};

// An OpenAI batch file. It is read twice, so that only a few bytes for each line stay in memory.
class BatchInput {
 public:
  // Takes stock of the whole file. Throws InputError.
  explicit BatchInput(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  size_t size() const { return line_hashes_.size(); }
  // Of the lines' content: a byte order mark, line ends and blank lines do not count.
  uint64_t fingerprint() const { return fingerprint_; }

  uint64_t hash_of_line(size_t index) const { return line_hashes_[index]; }
  // The line with this hash, wherever it has moved, unless an earlier line now has its custom_id.
  std::optional<size_t> find_line(uint64_t hash);

  // Indices must rise from call to call. Throws InputError if the file has changed meanwhile.
  BatchLine read(size_t index);

 private:
  std::filesystem::path path_;
  std::optional<RowReader> rows_;
  size_t lines_read_ = 0;

  uint64_t fingerprint_ = 0;
  std::vector<uint64_t> line_hashes_;
  std::vector<size_t> lines_by_hash_;  // Once find_line() has been called.
  std::vector<bool> repeats_id_;
};

}  // namespace gorgon
