#include "worker/drafters/medusa/medusa_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "core/io/json_file.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/drafters/token_map.h"

namespace gorgon {
namespace {

constexpr std::string_view kOtherModel = "these heads were made for another model: this one needs";

// "2.0.linear.bias" has the pattern "#.#.linear.bias" and the indices 2 and 0.
struct ParsedName {
  std::string prefix;
  std::string pattern;
  std::vector<int> indices;
};

ParsedName parse_name(std::string_view name) {
  constexpr int kIndexLimit = 1000;
  ParsedName parsed;
  for (const std::string_view prefix : {"medusa_head.", "medusa_heads."}) {
    if (name.starts_with(prefix)) parsed.prefix = prefix;
  }
  bool in_number = false;
  for (const char letter : name.substr(parsed.prefix.size())) {
    const bool is_digit = std::isdigit(static_cast<unsigned char>(letter)) != 0;
    if (is_digit && !in_number) parsed.indices.push_back(0);
    if (is_digit) parsed.indices.back() = std::min(parsed.indices.back() * 10 + (letter - '0'), kIndexLimit);
    if (!is_digit || !in_number) parsed.pattern += is_digit ? '#' : letter;
    in_number = is_digit;
  }
  return parsed;
}

// The counts come from the highest indices, so that a gap shows as a missing tensor later.
struct Census {
  MedusaLayout layout;
  int projections = 0;
};

Census take_census(const Checkpoint& checkpoint) {
  Census census;
  MedusaLayout& layout = census.layout;
  layout.biased = false;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const auto [prefix, pattern, indices] = parse_name(name);
    const bool is_block = pattern.starts_with("#.#.linear.") || pattern.starts_with("blocks.#.layers.#.");
    const bool is_projection = pattern == "#.#.weight" || pattern == "lm_heads.#.weight";
    if (!is_block && !is_projection) continue;
    layout.prefix = prefix;
    layout.vllm_names = !pattern.starts_with('#');
    layout.heads = std::max(layout.heads, indices[0] + 1);
    if (indices.size() > 1) layout.blocks = std::max(layout.blocks, indices[1] + (is_block ? 1 : 0));
    if (is_projection) census.projections = std::max(census.projections, indices[0] + 1);
    layout.biased = layout.biased || pattern.ends_with(".bias");
    layout.fp8 = layout.fp8 || tensor.type->dtype == DType::FP8;
  }
  return census;
}

std::vector<std::string> name_projections(const Checkpoint& checkpoint, const Census& census,
                                          const JsonField& settings) {
  const MedusaLayout& layout = census.layout;
  if (layout.vllm_names && settings["original_lm_head"].boolean_or(census.projections <= 1)) {
    for (const char* name : {"lm_heads.0.weight", "lm_head.weight"}) {
      if (checkpoint.find(layout.prefix + name) != nullptr) return {layout.prefix + name};
    }
    return {};
  }
  std::vector<std::string> names;
  for (int head = 0; head < layout.heads && (layout.vllm_names || census.projections > 0); ++head) {
    names.push_back(layout.prefix + (layout.vllm_names ? fmt::format("lm_heads.{}.weight", head)
                                                       : fmt::format("{}.{}.weight", head, layout.blocks)));
  }
  return names;
}

std::vector<TokenId> read_token_map(const Checkpoint& checkpoint, const std::string& name,
                                    const JsonField& declared_size, int vocab_size) {
  const StoredTensor* stored = checkpoint.find(name);
  const int64_t stored_size = stored != nullptr ? static_cast<int64_t>(stored->elements()) : vocab_size;
  const int64_t size = declared_size ? declared_size.integer(1, INT32_MAX) : stored_size;
  if (size >= vocab_size) return {};
  return read_real_ids(checkpoint.at(name), std::max<int64_t>(size, 1), vocab_size);
}

void fit_to_model(const Checkpoint& checkpoint, const JsonField& settings, const ModelConfig& config,
                  MedusaLayout& layout) {
  checkpoint.at(layout.block_tensor(0, 0, "weight"))
      .require_shape({config.hidden_size, config.hidden_size}, kOtherModel);
  const JsonField vocab_size = settings["vocab_size"];
  if (vocab_size && vocab_size.integer(1, INT32_MAX) != config.vocab_size) {
    vocab_size.refuse(
        fmt::format("is {}, but {} {}", vocab_size.integer(1, INT32_MAX), kOtherModel, config.vocab_size));
  }
  // Heads that borrow the model's output matrix score its whole vocabulary.
  if (layout.projections.empty()) return;
  layout.token_map = read_token_map(checkpoint, layout.prefix + "token_map", settings["truncated_vocab_size"],
                                    config.vocab_size);
  const StoredTensor& projection = checkpoint.at(layout.projections.front());
  layout.whole_projections = projection.shape == Shape{config.vocab_size, config.hidden_size};
  if (layout.whole_projections) return;
  const int64_t rows = layout.token_map.empty() ? config.vocab_size : std::ssize(layout.token_map);
  projection.require_shape({rows, config.hidden_size}, kOtherModel);
}

}  // namespace

std::string MedusaLayout::block_tensor(int head, int block, const std::string& leaf) const {
  return vllm_names ? fmt::format("{}blocks.{}.layers.{}.{}", prefix, head, block, leaf)
                    : fmt::format("{}{}.{}.linear.{}", prefix, head, block, leaf);
}

bool holds_medusa_heads(const Checkpoint& checkpoint) { return take_census(checkpoint).layout.heads > 0; }

MedusaLayout detect_medusa_layout(const Checkpoint& checkpoint, int head_count, const ModelConfig& config) {
  Census census = take_census(checkpoint);
  MedusaLayout& layout = census.layout;
  if (layout.heads == 0) checkpoint.refuse("no tensor here belongs to Medusa heads of a known layout");
  const int usable = std::min(layout.heads, kMaxDraftDepth);
  if (head_count > usable) {
    checkpoint.refuse(
        fmt::format("{} Medusa heads were asked for, but it has {} that can be used", head_count, usable));
  }
  layout.heads = head_count > 0 ? head_count : usable;
  const JsonField settings = JsonField::read_if_present(checkpoint.file().parent_path() / "config.json");
  layout.projections = name_projections(checkpoint, census, settings);
  fit_to_model(checkpoint, settings, config, layout);
  return layout;
}

}  // namespace gorgon
