#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/service.h"
#include "coordinator/text/tokenizer/tokenizer.h"
#include "tools/eval/data.h"
#include "tools/eval/verdict.h"

namespace gorgon::eval {

// What is evaluated: the engine in this process, or a server.
struct Subject {
  Service& service;
  std::function<std::vector<TokenId>(const Request&)> tokenize;
  Tokenizer decoder;  // A server's cannot encode.
  bool has_chat_template = false;
  int context_length = 0;
};

struct RunOptions {
  SamplingParams sampling;   // Sample i is drawn with seed + i.
  int concurrency = 1;       // How many samples are worked on at once.
  int max_input_length = 0;  // 0: prompts are not cut.
  std::optional<bool> chat;  // Unset: if the model has a chat template.
};

struct PromptTokens {
  std::vector<TokenId> tokens;
  bool was_cut = false;
};

// Usage, added up over samples.
struct Totals {
  int samples = 0;
  int truncated = 0;
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t steps = 0;

  void add(const Usage& usage);
  Totals& operator+=(const Totals& other);
  double tokens_per_step() const {
    return static_cast<double>(completion_tokens) / static_cast<double>(steps);
  }
};

// Runs an evaluation's samples, and keeps track of those that fail.
class Runner {
 public:
  // Throws InputError if a chat is asked for and there is no template. The samples must outlive this.
  Runner(Subject subject, RunOptions options, const std::vector<Sample>& samples);

  const Subject& subject() const { return subject_; }
  const RunOptions& options() const { return options_; }
  const std::vector<Sample>& samples() const { return *samples_; }
  bool uses_chat() const { return chat_; }

  // The prompt, with `ending` after its last message. If that is over `limit` tokens (0: none), the end of
  // that message is cut off, so that the ending and the template stay whole.
  PromptTokens prompt(const PromptRow& asked, const std::string& ending, int limit) const;

  Request request(size_t sample, std::vector<TokenId> prompt) const;

  // Calls `work` for each sample that has not failed yet, from several threads, and returns the seconds
  // that it took. A sample fails if its request is refused; any other error ends the evaluation.
  double for_each_sample(const std::string& label, const std::function<void(size_t sample)>& work);

  // The indices of the samples that never failed.
  std::vector<size_t> succeeded() const;
  const std::string& failure(size_t sample) const { return failures_[sample]; }

  // Adds `failed` and `failures`. A threshold, being about all samples, is missed if one failed.
  void report_failures(Verdict& verdict, bool has_threshold) const;

 private:
  std::vector<TokenId> encode(Prompt prompt, bool add_special) const;

  Subject subject_;
  RunOptions options_;
  const std::vector<Sample>* samples_;
  bool chat_;
  std::vector<std::string> failures_;  // By sample; empty for success.
};

}  // namespace gorgon::eval
