#include "cli/command_table.h"

namespace gorgon {

// Each factory is defined in cli/commands/NAME_command.cpp.

std::unique_ptr<Command> make_serve_command();
std::unique_ptr<Command> make_generate_command();
std::unique_ptr<Command> make_batch_command();
std::unique_ptr<Command> make_eval_acceptance_command();
std::unique_ptr<Command> make_eval_identity_command();
std::unique_ptr<Command> make_eval_summarize_command();
std::unique_ptr<Command> make_eval_code_command();
std::unique_ptr<Command> make_eval_perplexity_command();
std::unique_ptr<Command> make_train_heads_command();
std::unique_ptr<Command> make_tune_tree_command();
std::unique_ptr<Command> make_bench_command();
std::unique_ptr<Command> make_plan_command();
std::unique_ptr<Command> make_check_command();

std::vector<CommandEntry> command_table() {
  return {
      {"serve", "Serve gRPC, KServe and OpenAI clients", make_serve_command},
      {"generate", "Stream completions, from a model or a server", make_generate_command},
      {"batch", "Run an OpenAI batch file, resumably", make_batch_command},
      {"eval acceptance", "Measure tokens per step", make_eval_acceptance_command},
      {"eval identity", "Compare outputs and speed with speculation on and off", make_eval_identity_command},
      {"eval summarize", "Score summaries: ROUGE and perplexity", make_eval_summarize_command},
      {"eval code", "Score code completions: ROUGE and perplexity", make_eval_code_command},
      {"eval perplexity", "Measure perplexity on texts", make_eval_perplexity_command},
      {"train-heads", "Train Medusa heads on the model's own replies", make_train_heads_command},
      {"tune-tree", "Find the fastest tree for your prompts and hardware", make_tune_tree_command},
      {"bench", "Time steps, prefill, throughput or collectives", make_bench_command},
      {"plan", "Show each rank's memory and KV capacity, from the config alone", make_plan_command},
      {"check", "Test the ranks, their links and their exchange, with no model", make_check_command},
  };
}

}  // namespace gorgon
