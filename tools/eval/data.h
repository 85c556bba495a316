#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/prompts/prompt_row.h"

// The samples of evaluation files. Errors are InputErrors that name the file, the row and the expected keys.
namespace gorgon::eval {

// Each also takes any row that read_prompt_row() does, with an answer where it needs a reference.
enum class Task {
  Chat,       // MT-Bench, Spec-Bench.
  Summarize,  // CNN/DailyMail, SQuALITY, Spec-Bench.
  Code,       // HumanEval.
  Text,       // Any of those, or plain text.
  Load,       // The same, to be answered.
};

struct Sample {
  int line = 0;  // Or its place in an array.
  std::string category;
  PromptRow asked;
  bool is_bare_article = false;  // The prompt does not itself ask for a summary.
  std::string question;          // About the prompt, and never cut off.
  std::vector<std::string> references;
};

struct DataOptions {
  std::filesystem::path file;
  std::string prompt_key;     // Empty: the task's own.
  std::string reference_key;  // Likewise.
  std::string category;       // Empty: all; but to summarize, "summarization" if the file has that.
  std::optional<int> num_samples;
};

// At least one sample.
std::vector<Sample> read_samples(const DataOptions& options, Task task);

}  // namespace gorgon::eval
