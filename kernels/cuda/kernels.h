#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/backend.h"
#include "kernels/cuda/queue.h"

// The host's view of the .cu files. Backend describes what each operator computes.
namespace gorgon::cuda {

// Whether the device runs this build's Hopper code: wgmma, bulk copies and dependent launch.
bool runs_hopper_code();

void run_shared(const Queue& queue, const SharedOp& op);

void embed(const Queue& queue, const Matrix& table, TokenId first_token, const RowInfo* rows,
           const Matrix& out);
void add_norm(const Queue& queue, const NormArgs& args);
void convert(const Queue& queue, const Matrix& in, const Matrix& out, const int32_t* source_rows);
// The second half of gated_linear, after a plain product.
void apply_gate(const Queue& queue, const Matrix& gate_up, const Matrix& out);
void rotate_and_store(const Queue& queue, const RotateArgs& args);

// Attention deals the tiles of a context out to its splits in turn, by absolute position. So splits are
// balanced though the host knows no length, and a fixed split count fixes the order of arithmetic.
inline constexpr int kAttentionTile = 64;
inline constexpr int kMaxAttentionSplits = 16;
inline constexpr int kMaxQuantizedHeads = 16;

struct alignas(8) SoftmaxSums {
  float largest;  // In units of log2.
  float total;
};

// Unnormalized results, [row of the range, query head, split].
struct AttentionParts {
  float* values = nullptr;  // head_dim each.
  SoftmaxSums* sums = nullptr;
  int splits = 1;

  constexpr int64_t index(const AttentionArgs& args, int row, int head, int split) const {
    return (int64_t{row - args.row_range.begin} * args.query_heads + head) * splits + split;
  }
};

// The smallest range that holds both.
struct Cover {
  constexpr Range operator()(Range a, Range b) const {
    return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
  }
};

// A split's first tile that does not lie before `visible`.
constexpr int first_tile_of(Range visible, int split, int splits) {
  const int lowest = visible.end == 0 ? 0 : visible.begin / kAttentionTile;
  return lowest + (split + splits - lowest % splits) % splits;
}

// From a product with a stored key to a score in units of log2.
inline float score_scale(const KvLayer& kv) {
  return std::numbers::log2e_v<float> * kv.key_scale / std::sqrt(static_cast<float>(kv.head_dim));
}

// How many splits fill the device.
int attention_splits(const Queue& queue, const AttentionArgs& args);
// Attends to each row's span. Without parts, it takes that for everything and writes the 16-bit `out`.
void attend_to_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts);
// The same pair for large batches over an FP8 cache, in another order of arithmetic. 0 splits: not for these.
int decode_splits(const Queue& queue, const AttentionArgs& args);
void decode_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts);
// Merges the parts with each row's sinks and tail. With at most kMaxQuantizedHeads, `out` may be FP8.
void finish_attention(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts);

struct StreamingProduct {
  Matrix in;
  Matrix weight;
  Matrix out;
  bool gated = false;        // `out` is half as wide, and 16-bit.
  bool fixed_order = false;  // The order over K may depend on the weight's shape alone.
};

// Rows that the streaming product takes in one pass over the weights.
inline constexpr int kStreamedRows = 64;

// Needs runs_hopper_code().
void stream_product(const Queue& queue, const StreamingProduct& product);

}  // namespace gorgon::cuda
