#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/io/json_file.h"

// The rows of evaluation files. Errors are InputErrors that name the file, the line and the expected keys.
namespace gorgon::eval {

struct Row {
  int line = 0;
  JsonField fields;
};

// What becomes of a line that is not JSON.
enum class BadLines { Refuse, Skip };

// JSON Lines, gzipped or not. Blank lines are skipped. `expected_keys` is for the error on an empty file.
std::vector<Row> read_rows(const std::filesystem::path& file, const std::string& expected_keys,
                           BadLines bad_lines = BadLines::Refuse);

enum class Task {
  Chat,       // MT-Bench, Spec-Bench.
  Summarize,  // CNN/DailyMail, SQuALITY, Spec-Bench.
  Code,       // HumanEval.
  Text,       // Any of those, or plain text.
};

struct Sample {
  int line = 0;
  std::string category;
  std::vector<std::string> turns;  // What is asked; at least one.
  bool is_bare_article = false;    // The first turn does not itself ask for a summary.
  std::string question;            // About the first turn, and never cut off.
  std::vector<std::string> references;
};

struct DataOptions {
  std::filesystem::path file;
  std::string category;  // Empty: all; but to summarize, "summarization" if the file has that.
  std::optional<int> num_samples;
};

// At least one sample.
std::vector<Sample> read_samples(const DataOptions& options, Task task);

}  // namespace gorgon::eval
