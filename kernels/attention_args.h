#pragma once

#include "core/ids.h"
#include "kernels/matrix.h"

namespace gorgon {

// Where one position's KV lives: page * kPageTokens + offset.
using KvCell = int32_t;
inline constexpr KvCell kNoCell = -1;

// One layer's pages on one rank: [page][key, value][kv_head][kPageTokens][head_dim].
struct KvLayer {
  void* data = nullptr;
  DType dtype = DType::F32;
  int kv_heads = 0;
  int head_dim = 0;
  float key_scale = 1;  // FP8 only: real = stored * scale.
  float value_scale = 1;

  constexpr int64_t page_elements() const { return int64_t{2} * kv_heads * kPageTokens * head_dim; }
  constexpr int64_t value_distance() const { return page_elements() / 2; }
  // In elements. The value lies value_distance() further.
  constexpr int64_t key_offset(KvCell cell, int kv_head) const {
    return cell / kPageTokens * page_elements() +
           int64_t{kv_head * kPageTokens + cell % kPageTokens} * head_dim;
  }
};

// A row attends, in this order, to the sinks [0, sink_count), the slot's positions `span`, and the
// cells of its tail, which stand for the positions from span.end up to its own. Only the tail can
// hold drafts, so nothing else needs a tree mask.
struct RowInfo {
  TokenId token = 0;
  int32_t position = 0;
  KvCell cell = kNoCell;  // Where its KV goes. A row that only pads the step has none, and sees nothing.
  int32_t segment = 0;
  Range span;
  int32_t sink_count = 0;  // Sinks see the query as if it stood at position - (span.begin - sink_count).
  int32_t tail_count = 0;
  KvCell tail[kMaxStepTokens] = {};
};

struct SegmentInfo {
  const PageId* pages = nullptr;  // The slot's page table.
  int32_t first_row = 0;
  int32_t rows = 0;       // 0 if the segment only pads the step.
  int32_t kv_length = 0;  // Positions whose KV was written before this step.
};

// Whose earlier KV an attention will read.
struct KvReads {
  KvLayer kv;
  const SegmentInfo* segments = nullptr;
  int segment_count = 0;
};

constexpr KvCell cell_of(const PageId* pages, int position) {
  return static_cast<int32_t>(pages[position / kPageTokens]) * kPageTokens + position % kPageTokens;
}

struct Rotation {
  float cos = 1;
  float sin = 0;
};

// Adds the bias, normalizes each head, rotates the pairs (i, i + head_dim / 2), leaves the queries
// in `qkv` and stores keys and values at each row's cell.
struct RotateArgs {
  Matrix qkv;  // [rows, (query_heads + 2 * kv_heads) * head_dim]
  int query_heads = 0;
  const RowInfo* rows = nullptr;
  const Rotation* rotations = nullptr;  // [position, head_dim / 2]
  const float* bias = nullptr;          // Optional; one for each column of `qkv`.
  const float* query_norm = nullptr;    // Optional, as a pair; [head_dim].
  const float* key_norm = nullptr;
  float norm_epsilon = 0;
  KvLayer kv;
  // Optional: the input of the product that made `qkv`. A cache may drop it, and the keys and values in
  // `qkv`.
  Matrix spent = {};
};

// On a GPU, room for unnormalized results: one part for each row and query head, or for each of their splits.
struct AttentionScratch {
  float* values = nullptr;  // head_dim for each part.
  void* sums = nullptr;     // Two floats for each.
  int64_t parts = 0;
  void* unquantized = nullptr;  // A 16-bit `out`.
};

// Softmax attention for `row_range`, which holds the rows of `segment_range` and perhaps padding.
// Query head h reads KV head h / (query_heads / kv_heads).
struct AttentionArgs {
  Matrix qkv;  // As RotateArgs left it; all rows of the step.
  Matrix out;  // [rows, query_heads * head_dim]; all rows of the step.
  int query_heads = 0;
  const RowInfo* rows = nullptr;
  const SegmentInfo* segments = nullptr;
  Range row_range;
  Range segment_range;
  int longest_segment = 0;              // A bound on the rows of any one of them.
  const Rotation* rotations = nullptr;  // For sinks.
  KvLayer kv;
  AttentionScratch scratch;
  float query_scalar = 0;  // Scores are divided by its root. 0: head_dim.
  float score_cap = 0;     // Then a score x becomes cap * tanh(x / cap). 0: none.

  constexpr float squared_divisor() const {
    return query_scalar > 0 ? query_scalar : static_cast<float>(kv.head_dim);
  }
};

}  // namespace gorgon
