#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/lookahead_shape.h"
#include "worker/drafters/medusa/medusa_shape.h"

namespace gorgon {

enum class DrafterKind { Medusa, Ngram, Eagle3, Recurrent, DFlash, Model, Lookahead };

// The engine flags that a worker reads, with hub names already resolved to folders. 0 picks a default.
struct WorkerOptions {
  std::filesystem::path model;
  bool random_weights = false;
  std::optional<DType> dtype;
  std::optional<DType> kv_dtype;
  Quantize quantize = Quantize::None;
  bool widen_fp8 = false;
  std::optional<bool> int4_in_fp8;  // Of the activations. Unset: where that is faster.

  std::vector<DrafterKind> drafters;  // None: plain decoding.
  std::filesystem::path heads;        // For the drafters that read heads, unless the weights are random.
  std::filesystem::path draft_model;
  std::optional<LookaheadShape> lookahead;
  int medusa_heads = 0;
  bool own_head_projections = false;        // For random heads.
  std::optional<MedusaShape> random_heads;  // Their whole shape, in place of those two.
  std::string medusa_choices;  // JSON or a file. Empty: medusa_choices.json beside the heads, or built.
  int max_draft_len = 0;
  bool copies_lm_head = true;        // To FP8, for Medusa's heads beside FP8 products. fit_memory() decides.
  bool whole_medusa_blocks = false;  // On every rank, as MedusaPass needs them.

  int max_seq_len = 0;
  int max_batch_size = 0;
  int max_step_rows = 0;
  int64_t kv_cache_tokens = 0;
  int attention_window = 0;
  int sink_tokens = 0;
  int steps_in_flight = 0;
  int ranks_on_device = 1;  // How many ranks share this device's memory.

  bool operator==(const WorkerOptions&) const = default;
};

}  // namespace gorgon
