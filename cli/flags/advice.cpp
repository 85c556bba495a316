#include "cli/flags/advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <string_view>
#include <utility>

namespace gorgon {
namespace {

// Flags of TensorRT-LLM, vLLM and ModelOpt. docs/migrating.md has the same for people.
struct Counterpart {
  std::string_view theirs;  // With spaces between them.
  std::string_view ours;    // If not empty, the row counts only for commands with this flag.
  std::string_view advice = {};
};

constexpr auto kCounterparts = std::to_array<Counterpart>({
    {"tensor-parallel-size tp-size tp", "",
     "the launcher starts a rank for each GPU, as in `mpirun -np 2 --bind-to none gorgon ...`"},
    {"pipeline-parallel-size pp-size pp", "",
     "there is only tensor parallelism, over the ranks of `mpirun -np N`"},
    {"engine-dir checkpoint-dir", "model", "no engine is built: give the Hugging Face checkpoint as --model"},
    {"model-dir hf-model-dir model-path", "model"},
    {"tokenizer-dir", "tokenizer"},
    {"medusa-model-dir speculative-model spec-model", "heads"},
    {"speculative-config speculative-decoding-mode spec-method", "drafter", "use --heads and --drafter"},
    {"lookahead-config lookahead-decoding-config", "lookahead"},
    {"draft-model-dir draft-engine-dir speculative-model", "draft-model"},
    {"num-speculative-tokens spec-tokens", "max-draft-len"},
    {"max-model-len", "max-seq-len"},
    {"max-num-seqs", "max-batch-size"},
    {"max-num-batched-tokens max-num-tokens", "max-step-rows"},
    {"max-tokens-in-paged-kv-cache", "kv-cache-tokens"},
    {"gpu-memory-utilization kv-cache-free-gpu-memory-fraction", "kv-cache-tokens",
     "the KV cache takes the free memory, unless --kv-cache-tokens sets its size"},
    {"kv-cache-dtype", "kv-dtype"},
    {"data-type", "dtype"},
    {"quantization qformat", "quantize"},
    {"max-attention-window-size", "attention-window"},
    {"sink-token-length", "sink-tokens"},
    {"no-enable-prefix-caching no-kv-cache-enable-block-reuse", "no-prefix-cache"},
    {"enable-prefix-caching kv-cache-enable-block-reuse enable-chunked-prefill enable-chunked-context "
     "enable-auto-tool-choice eval-ppl",
     "", "leave it out, as that is the default"},
    {"trust-remote-code", "", "leave it out, as no code of a model is ever run"},
    {"tool-call-parser", "tool-format"},
    {"host port", "http", "give --http HOST:PORT for the OpenAI routes, and --grpc HOST:PORT"},
    {"api-key", "token-file", "put the token in $GORGON_TOKEN, or in the file that --token-file names"},
    {"input-text", "prompt"},
    {"max-output-len output-len max-new-tokens", "max-tokens"},
    {"random-seed", "seed"},
    {"num-return-sequences", "n"},
    {"beam-search-diversity-rate", "beam-diversity-rate"},
    {"stop-words", "stop"},
    {"end-id", "stop-token-ids"},
    {"dataset-dir", "data"},
    {"max-ite", "num-samples"},
    {"batch-size", "concurrency"},
    {"tensorrt-llm-rouge1-threshold", "rouge1-threshold"},
    {"tensorrt-llm-ppl-threshold", "perplexity-threshold"},
});

// Levenshtein's.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> costs(to.size() + 1);
  std::iota(costs.begin(), costs.end(), 0);
  for (const char letter : from) {
    size_t diagonal = costs[0]++;
    for (size_t end = 1; end <= to.size(); ++end) {
      const size_t replaced = std::exchange(diagonal, costs[end]) + (letter == to[end - 1] ? 0 : 1);
      costs[end] = std::min({replaced, costs[end] + 1, costs[end - 1] + 1});
    }
  }
  return costs.back();
}

}  // namespace

std::string nearest_name(const std::string& word, const std::vector<std::string>& names) {
  const auto distance = [&](const std::string& name) { return edit_distance(word, name); };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  if (nearest != names.end() && distance(*nearest) <= std::min<size_t>((word.size() + 1) / 3, 3))
    return *nearest;
  // A part of just one name, such as "temp".
  const auto has_word = [&](const std::string& name) { return name.find(word) != std::string::npos; };
  return word.size() > 2 && std::ranges::count_if(names, has_word) == 1
             ? *std::ranges::find_if(names, has_word)
             : "";
}

std::string advice_on(const std::string& argument, const std::vector<std::string>& flags) {
  if (!argument.starts_with('-')) {
    const bool is_truth =
        argument == "true" || argument == "false" || argument == "True" || argument == "False";
    return is_truth ? "a switch stands alone, or takes =false"
                    : "every value follows a flag, such as --model";
  }
  std::string name = argument.substr(0, argument.find('='));
  name.erase(0, name.find_first_not_of('-'));
  std::ranges::replace(name, '_', '-');
  for (const auto& [theirs, ours, advice] : kCounterparts) {
    if (fmt::format(" {} ", theirs).find(" " + name + " ") == std::string::npos) continue;
    if (!ours.empty() && std::ranges::count(flags, ours) == 0) continue;
    return advice.empty() ? fmt::format("use --{}", ours) : std::string(advice);
  }
  const std::string nearest = nearest_name(name, flags);
  return nearest.empty() ? "" : "the nearest flag is --" + nearest;
}

}  // namespace gorgon
