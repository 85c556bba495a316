#include "tools/eval/data.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/errors.h"

namespace gorgon::eval {
namespace {

// The keys of a data set that a task is made for.
struct Layout {
  std::string asked;
  std::string answer = {};
};

std::vector<Layout> layouts_of(Task task) {
  switch (task) {
    case Task::Chat:
      return {{"turns"}, {"prompt"}};
    case Task::Summarize:
      return {{"article", "highlights"}, {"input", "output"}, {"turns", "reference"}};
    case Task::Code:
      return {{"prompt", "canonical_solution"}};
    case Task::Text:
    case Task::Load:
      break;
  }
  return {{"text"}, {"article"}, {"document"}, {"input"}, {"turns"}, {"prompt"}};
}

bool needs_references(Task task) { return task == Task::Summarize || task == Task::Code; }

std::string expected_keys(const DataOptions& options, Task task) {
  const auto or_else = [](const std::string& key, const char* usual) { return key.empty() ? usual : key; };
  if (!needs_references(task)) {
    return (task == Task::Chat || !options.prompt_key.empty() ? "" : "text, article, document, input, ") +
           or_else(options.prompt_key, kPromptKeys);
  }
  if (!options.prompt_key.empty() || !options.reference_key.empty()) {
    return or_else(options.prompt_key, "of a prompt") + " and " +
           or_else(options.reference_key, "of its answer");
  }
  return fmt::format(
      "{}, instruction and output (Alpaca), or messages or conversations that end with an answer",
      task == Task::Code ? "prompt and canonical_solution"
                         : "article and highlights, document and questions, input and output, "
                           "turns and reference");
}

// Spec-Bench and MT-Bench have an entry for each turn, which may list alternatives. Only the first turn is
// asked.
std::vector<std::string> references_of(JsonField field, size_t turns) {
  if (field.is_list() && field.items().size() == turns) field = field.items()[0];
  if (!field.is_list()) return {field.text()};
  std::vector<std::string> texts;
  for (const JsonField& item : field.items()) texts.push_back(item.text());
  if (texts.empty()) field.refuse("is empty");
  return texts;
}

// A row of SQuALITY is a story and several questions, each with several answers.
std::vector<Sample> squality_samples(const Sample& story, const JsonField& questions) {
  std::vector<Sample> samples;
  for (const JsonField& question : questions.items()) {
    Sample& sample = samples.emplace_back(story);
    sample.question = question["question_text"].text();
    for (const JsonField& response : question["responses"].items()) {
      sample.references.push_back(response["response_text"].text());
    }
    if (sample.references.empty()) question["responses"].refuse("is missing or empty");
  }
  return samples;
}

// Without `asked` if the row is in none of the task's own layouts.
Layout layout_of(const JsonField& fields, const DataOptions& options, Task task) {
  if (task == Task::Summarize && fields["document"] && fields["questions"] && options.prompt_key.empty() &&
      options.reference_key.empty()) {
    return {"document", "questions"};
  }
  Layout found{options.prompt_key, options.reference_key};
  for (const auto& [asked, answer] : layouts_of(task)) {
    // Alpaca's `input` is only a part of its prompt, and its `text` has the answer too.
    if (fields["instruction"] && (asked == "input" || (asked == "text" && task == Task::Load))) continue;
    const bool is_answered = answer.empty() || fields[answer];
    if (found.asked.empty() && fields[asked] && (is_answered || !options.reference_key.empty()))
      found.asked = asked;
    if (options.reference_key.empty() && is_answered && (found.answer.empty() || found.asked == asked))
      found.answer = answer;
  }
  return found;
}

// None if a key is missing.
std::vector<Sample> samples_of(const Row& row, const JsonField& fields, const DataOptions& options,
                               Task task) {
  const Layout layout = layout_of(fields, options, task);
  std::optional<PromptRow> asked = read_prompt_row(options.file, row, fields, layout.asked);
  if (!asked) return {};
  Sample sample;
  sample.line = static_cast<int>(row.number);
  sample.category = fields["category"].text_or("");
  sample.asked = std::move(*asked);
  sample.is_bare_article = layout.asked == "article";
  if (!needs_references(task)) {
    auto* text = std::get_if<std::string>(&sample.asked.prompt);
    if (text != nullptr && task != Task::Chat && options.prompt_key.empty())
      *text += fields["canonical_solution"].text_or("");
  } else if (layout.answer == "questions" && options.reference_key.empty()) {
    return squality_samples(sample, fields["questions"]);
  } else if (!layout.answer.empty()) {
    if (!fields[layout.answer]) return {};
    sample.references = references_of(fields[layout.answer], 1 + sample.asked.later_turns.size());
  } else if (sample.asked.answer) {
    sample.references = {*sample.asked.answer};
  } else if (!sample.asked.asks_nothing()) {
    return {};
  }
  return {sample};
}

}  // namespace

std::vector<Sample> read_samples(const DataOptions& options, Task task) {
  const std::string keys = expected_keys(options, task);
  const std::vector<Row> rows = read_rows(options.file, keys);
  std::string category = options.category;
  if (category.empty() && task == Task::Summarize && std::ranges::any_of(rows, [&](const Row& row) {
        return row.parse(options.file)["category"].text_or("") == "summarization";
      })) {
    category = "summarization";
  }

  std::vector<Sample> samples;
  size_t empty_chats = 0;
  for (const Row& row : rows) {
    const JsonField fields = row.parse(options.file);
    if (!category.empty() && fields["category"].text_or("") != category) continue;
    std::vector<Sample> found = samples_of(row, fields, options, task);
    if (found.empty()) {
      refuse_keys(options.file, row, keys,
                  needs_references(task) ? "--prompt-key and --reference-key name others" : kPromptKeyAdvice);
    }
    for (Sample& sample : found) {
      if (options.num_samples && std::ssize(samples) == *options.num_samples) break;
      if (sample.asked.asks_nothing()) {
        ++empty_chats;
      } else {
        samples.push_back(std::move(sample));
      }
    }
  }
  note_empty_chats(options.file, empty_chats, samples.size());
  if (samples.empty()) {
    throw InputError(fmt::format("{}: no row has the category '{}'", options.file.string(), category));
  }
  return samples;
}

}  // namespace gorgon::eval
