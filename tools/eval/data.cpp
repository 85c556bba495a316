#include "tools/eval/data.h"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <sstream>

#include "core/errors.h"

namespace gorgon::eval {
namespace {

// zlib passes a file that is not compressed through as it is.
std::string read_maybe_gzipped(const std::filesystem::path& file) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> stream(gzopen(file.c_str(), "rb"), gzclose);
  if (!stream) throw InputError(fmt::format("{}: {}", file.string(), std::generic_category().message(errno)));
  std::string contents;
  std::vector<char> buffer(1 << 16);
  int count = 0;
  while ((count = gzread(stream.get(), buffer.data(), buffer.size())) > 0)
    contents.append(buffer.data(), count);
  int status = Z_OK;
  const char* message = gzerror(stream.get(), &status);  // It starts with the file's name.
  if (status != Z_OK) throw InputError(message);
  return contents;
}

std::string expected_keys(Task task) {
  switch (task) {
    case Task::Chat:
      return "`turns` or `prompt`";
    case Task::Summarize:
      return "`article` and `highlights`, `document` and `questions`, `input` and `output`, "
             "or `turns` and `reference`";
    case Task::Code:
      return "`prompt` and `canonical_solution`";
    case Task::Text:
      break;
  }
  return "`text`, `article`, `document`, `input`, `turns` or `prompt`";
}

std::vector<std::string> texts_of(const JsonField& field) {
  if (!field.is_list()) return {field.text()};
  std::vector<std::string> texts;
  for (const JsonField& item : field.items()) texts.push_back(item.text());
  if (texts.empty()) field.refuse("is empty");
  return texts;
}

// Spec-Bench and MT-Bench have an entry for each turn, which may list alternatives. Only the first turn is
// asked.
std::vector<std::string> references_of(const JsonField& field, size_t turns) {
  if (!field.is_list()) return texts_of(field);
  const std::vector<JsonField> entries = field.items();
  return texts_of(entries.size() == turns ? entries[0] : field);
}

// The sample that a row is, with the texts under these keys; none if a key is missing.
std::vector<Sample> sample_from(const Row& row, const std::string& asked, const std::string& answer = {}) {
  if (!row.fields[asked] || (!answer.empty() && !row.fields[answer])) return {};
  Sample sample;
  sample.line = row.line;
  sample.category = row.fields["category"].text_or("");
  sample.turns = texts_of(row.fields[asked]);
  sample.is_bare_article = asked == "article";
  if (!answer.empty()) sample.references = references_of(row.fields[answer], sample.turns.size());
  return {sample};
}

// A row of SQuALITY is a story and several questions, each with several answers.
std::vector<Sample> squality_samples(const Row& row) {
  std::vector<Sample> samples;
  for (const Sample& story : sample_from(row, "document")) {
    for (const JsonField& question : row.fields["questions"].items()) {
      Sample& sample = samples.emplace_back(story);
      sample.question = question["question_text"].text();
      for (const JsonField& response : question["responses"].items()) {
        sample.references.push_back(response["response_text"].text());
      }
      if (sample.references.empty()) question["responses"].refuse("is missing or empty");
    }
  }
  return samples;
}

std::vector<Sample> samples_of(const Row& row, Task task) {
  const auto first_of = [&](std::initializer_list<std::pair<const char*, const char*>> layouts) {
    for (const auto& [asked, answer] : layouts) {
      if (auto samples = sample_from(row, asked, answer); !samples.empty()) return samples;
    }
    return std::vector<Sample>();
  };
  switch (task) {
    case Task::Chat:
      return first_of({{"turns", ""}, {"prompt", ""}});
    case Task::Summarize:
      if (row.fields["document"]) return squality_samples(row);
      return first_of({{"article", "highlights"}, {"input", "output"}, {"turns", "reference"}});
    case Task::Code:
      return first_of({{"prompt", "canonical_solution"}});
    case Task::Text:
      break;
  }
  std::vector<Sample> samples = first_of(
      {{"text", ""}, {"article", ""}, {"document", ""}, {"input", ""}, {"turns", ""}, {"prompt", ""}});
  for (Sample& sample : samples) sample.turns[0] += row.fields["canonical_solution"].text_or("");
  return samples;
}

}  // namespace

std::vector<Row> read_rows(const std::filesystem::path& file, const std::string& expected_keys,
                           BadLines bad_lines) {
  std::istringstream lines(read_maybe_gzipped(file));
  std::vector<Row> rows;
  bool skipped = false;
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      rows.push_back({number, JsonField::parse(line, fmt::format("{}, line {}", file.string(), number))});
    } catch (const InputError&) {
      if (bad_lines == BadLines::Refuse) throw;
      skipped = true;
    }
  }
  if (rows.empty() && !skipped) {
    throw InputError(fmt::format("{}, line 1: the file is empty; expected JSON objects with the keys {}",
                                 file.string(), expected_keys));
  }
  return rows;
}

std::vector<Sample> read_samples(const DataOptions& options, Task task) {
  const std::vector<Row> rows = read_rows(options.file, expected_keys(task));
  const auto is_in = [](const Row& row, const std::string& category) {
    return category.empty() || row.fields["category"].text_or("") == category;
  };
  std::string category = options.category;
  if (category.empty() && task == Task::Summarize &&
      std::ranges::any_of(rows, [&](const Row& row) { return is_in(row, "summarization"); })) {
    category = "summarization";
  }

  std::vector<Sample> samples;
  for (const Row& row : rows) {
    if (!is_in(row, category)) continue;
    const std::vector<Sample> found = samples_of(row, task);
    if (found.empty()) {
      throw InputError(fmt::format("{}, line {}: expected the keys {}", options.file.string(), row.line,
                                   expected_keys(task)));
    }
    samples.insert(samples.end(), found.begin(), found.end());
  }
  if (samples.empty()) {
    throw InputError(fmt::format("{}: no row has the category '{}'", options.file.string(), category));
  }
  if (options.num_samples && *options.num_samples < std::ssize(samples)) samples.resize(*options.num_samples);
  return samples;
}

}  // namespace gorgon::eval
