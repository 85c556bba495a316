#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/eval/runner.h"

// Generated summaries or code, scored against references.
namespace gorgon::eval {

// Another engine's answer to one sample.
struct OtherAnswer {
  std::vector<std::string> outputs;  // One for each beam, best first.
  std::optional<double> perplexity;
};

// By sample; without outputs where the other engine reports an error. The file is laid out like our own
// outputs.jsonl. Throws InputError if it lacks a sample, or was made from other data.
std::vector<OtherAnswer> read_other_answers(const std::filesystem::path& file,
                                            const std::vector<Sample>& samples);

struct QualityOptions {
  std::optional<double> rouge1_threshold;  // On the first beam, from 0 to 100.
  std::optional<double> perplexity_threshold;
  std::vector<OtherAnswer> others;  // Empty: no comparison.
};

struct QualityVerdict {
  Verdict verdict;
  std::string outputs;  // JSON Lines, one for each sample.
};

QualityVerdict measure_quality(Runner& runner, const QualityOptions& options);

}  // namespace gorgon::eval
