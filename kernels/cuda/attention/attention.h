#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "kernels/attention_args.h"
#include "kernels/cuda/queue.h"

// The host's view of the attention kernels. They keep to the one order of online_softmax.cuh.
namespace gorgon::cuda {

inline constexpr int kAttentionTile = 64;
inline constexpr int kTilePages = kAttentionTile / kPageTokens;
inline constexpr int kMaxAttentionSplits = 16;

// Runs of tiles are dealt out to the splits in turn, by absolute position. So splits are balanced though the
// host knows no length.
struct Splits {
  int count = 1;     // A power of two.
  int run_bits = 6;  // A run has 2^run_bits positions.
};

struct alignas(8) SoftmaxSums {
  float offset;  // What was taken from every score, in units of log2.
  float total;
};

// Unnormalized results, [row of the range, query head, part].
struct AttentionParts {
  float* values = nullptr;  // head_dim each.
  SoftmaxSums* sums = nullptr;
  Splits splits;
  int count =
      1;  // One for each split, if each has a block of its own; or 1, if a block merges them as it goes.

  constexpr int64_t index(const AttentionArgs& args, int row, int head, int part) const {
    return (int64_t{row - args.row_range.begin} * args.query_heads + head) * count + part;
  }
};

inline Matrix wide_output(const AttentionArgs& args) {
  return {args.scratch.unquantized, args.qkv.dtype, args.out.rows, args.out.cols, args.out.cols};
}

// From a product with a stored key to a score in units of log2, if there is no soft cap.
inline float score_scale(const AttentionArgs& args) {
  return std::numbers::log2e_v<float> * args.kv.key_scale / std::sqrt(args.squared_divisor());
}

// The same with one: a score is `outer` times squashed() of the product.
struct ScoreScales {
  float outer;
  float inner;  // 0: no cap.
};

inline ScoreScales score_scales(const AttentionArgs& args) {
  if (args.score_cap == 0) return {score_scale(args), 0};
  return {std::numbers::log2e_v<float> * args.score_cap, 2 * score_scale(args) / args.score_cap};
}

// About what fills the device with a whole tree's queries. Where that takes many, longer runs leave some
// unused in a short context, since each costs a merge.
inline Splits fixed_splits(int query_heads) {
  const int count = std::clamp(static_cast<int>(std::bit_ceil(256U / query_heads)), 4, kMaxAttentionSplits);
  return {count, count == kMaxAttentionSplits ? 7 : 6};
}

// Heads of 256 and soft caps have kernels of their own, and cost the others nothing.
inline bool is_general(const AttentionArgs& args) { return args.kv.head_dim > 128 || args.score_cap > 0; }
int general_span_blocks(const AttentionArgs& args);
void attend_to_general_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts);

// How many blocks attend_to_spans() takes for each part.
int span_blocks(const Queue& queue, const AttentionArgs& args);
// With a `rotation`, for which spans_should_rotate(), it does that too, and leaves the queries in
// wide_output().
void attend_to_spans(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
                     const Matrix& next_weight, const RotateArgs& rotation = {});
bool spans_should_rotate(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts,
                         const RotateArgs& rotation);

// In a large batch with few queries for each KV head, a block finishes its own queries while the others keep
// the memory busy. These write a 16-bit `out`, with the same bits.
inline constexpr int kMostFinishedQueries = 8;
inline int most_queries(const AttentionArgs& args) {
  return args.longest_segment * args.query_heads / args.kv.kv_heads;
}
bool is_fp8_batch(const Queue& queue, const AttentionArgs& args);
void attend_to_fp8_batch(const Queue& queue, const AttentionArgs& args, Splits splits);
bool is_16_bit_batch(const Queue& queue, const AttentionArgs& args);
void attend_to_16_bit_batch(const Queue& queue, const AttentionArgs& args, Splits splits);

// Merges the parts with each row's sinks and tail.
bool finishes_to_fp8(const AttentionArgs& args, const AttentionParts& parts);
void finish_attention(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts);

}  // namespace gorgon::cuda
