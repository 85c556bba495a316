#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace gorgon {

// What a batch needs to know of one line of its output.
struct StoredRecord {
  size_t number = 0;  // As an editor counts.
  int64_t offset = 0;
  int64_t bytes = 0;  // Without the newline.
  bool has_newline = false;
  bool is_blank = true;
  bool is_json = false;
  std::string start;  // Its first few bytes.

  std::string id;
  std::string model;
  bool failed = false;
};

// Reads an output file in little memory, however long its lines are.
class RecordReader {
 public:
  // Throws InputError.
  explicit RecordReader(const std::filesystem::path& path);

  std::optional<StoredRecord> next();

 private:
  std::ifstream file_;
  size_t lines_read_ = 0;
  int64_t offset_ = 0;
};

}  // namespace gorgon
