#pragma once

#include <filesystem>
#include <optional>

#include "cli/command.h"
#include "cli/flags/client_flags.h"
#include "tools/bench/load_generator.h"

namespace gorgon {

// What load to make. To run one without a command line, set the fields.
struct LoadFlags {
  std::filesystem::path data;  // Empty: prompts of random tokens, whose answers ignore the end token.
  std::string prompt_key;
  bool chat = false;
  std::optional<int> prompt_tokens;  // Unset: 128, like max_tokens.
  std::optional<int> requests;       // Unset: the file's prompts, or four for each unit of concurrency.
  std::optional<int> concurrency;    // Unset: 1, or no limit if there is a rate.
  std::optional<double> rate;
  SamplingParams sampling;  // Request i is drawn with seed + i. The seed also picks prompts and arrivals.

  LoadFlags() { sampling.temperature = 0; }
  void declare(OptionTable& options);
  bool is_given() const {
    return !data.empty() || !prompt_key.empty() || chat || prompt_tokens || requests || concurrency || rate;
  }

  // Throws InputError. Requests that fail are counted in the result.
  LoadResult run(Service& service, int vocab_size) const;
};

// `bench --server`: every rank calls it, and rank 0 loads the server and prints the report.
ExitCode bench_server(const Invocation& invocation, const ClientFlags& client, const LoadFlags& load);

}  // namespace gorgon
