#pragma once

#include "comm/collectives/collectives.h"
#include "worker/model/weights.h"

namespace gorgon {

// Segments of one kind, which attention takes in one call.
struct SegmentGroup {
  Range segments;
  Range rows;
  int longest = 0;
};

// The rows of one forward pass, in backend memory. Counts include padding.
struct RowBatch {
  const RowInfo* rows = nullptr;
  const SegmentInfo* segments = nullptr;
  const int32_t* sampled_sources = nullptr;
  SegmentGroup trees;
  SegmentGroup chains;  // After the trees.
  int sampled_count = 0;
  bool rounded = false;         // To sizes that many steps share.
  bool trees_in_tails = false;  // No tree's span reaches past its segment's kv_length.

  static RowBatch of_trees(const RowInfo* rows, const SegmentInfo* segments, int count, int rows_each) {
    const int end = count * rows_each;
    return {rows, segments, nullptr, {{0, count}, {0, end}, rows_each}, {{count, count}, {end, end}}};
  }

  int row_count() const { return chains.rows.end; }
  int segment_count() const { return chains.segments.end; }
};

// Activations in whichever form the next weight multiplies: FP8 for an FP8 weight, else as they are.
class ProductInput {
 public:
  ProductInput(int rows, int cols, DType activations, Arena& arena)
      : plain_(arena.matrix(rows, cols, activations)), quantized_(arena.matrix(rows, cols, DType::FP8)) {}

  Matrix plain(int rows) const { return plain_.first(rows); }
  Matrix for_weight(const Weight& weight, int rows) const {
    return (weight.takes_fp8() ? quantized_ : plain_).first(rows);
  }

  // `values`, converted if the weight needs that.
  Matrix from(Backend& backend, const Matrix& values, const Weight& weight) const;

 private:
  Matrix plain_;
  Matrix quantized_;
};

// A view of some of an unscaled matrix's columns.
Matrix columns(Matrix matrix, Range range);

// One rank's share of the blocks of a layer, and their activations. A block leaves this rank's part of
// its output in delta(). The next sum_and_norm() adds up the parts, and adds them to residual().
class Decoder {
 public:
  Decoder(const ModelConfig& config, const Shard& shard, DType activations, DType residual, int max_rows,
          int max_positions, Arena& arena, Collectives& collectives);

  // Needed before it runs layers that have 4-bit weights.
  void make_room_for(std::span<const LayerWeights> layers, Arena& arena);

  void embed(const Matrix& table, const RowBatch& batch);
  // For as many rows as `out` has.
  NormArgs norm_args(const float* weight, const Matrix& out) const;
  void sum_and_norm(const NormArgs& args);
  // Otherwise residual() is for sum_and_norm() alone, which may keep each row on just one rank.
  void keep_whole_residual(bool whole) { whole_residual_ = whole; }
  // Afterwards `input` is undefined.
  void attention_block(const LayerWeights& layer, const Matrix& input, const RowBatch& batch,
                       const KvLayer& kv);
  // The attention block's writes to the cache, and nothing else.
  void store_kv(const LayerWeights& layer, const Matrix& input, const RowBatch& batch, const KvLayer& kv);
  // Starts with its own norm. The next one must apply the layer's mlp_output_norm.
  void mlp_block(const LayerWeights& layer, int rows);

  Matrix residual(int rows) const { return residual_.first(rows); }
  Matrix delta(int rows) const { return delta_.first(rows); }
  Matrix gated_of(const LayerWeights& layer, int rows) const { return gated_.for_weight(layer.down, rows); }
  // Room for a norm's output, on its way to this weight.
  Matrix normed(const Weight& weight, int rows) const { return normed_.for_weight(weight, rows); }

 private:
  struct RopeTables {
    const Rotation* forward = nullptr;
    const Rotation* for_sinks = nullptr;  // Without YaRN's factor, which the queries have already.
  };

  static RopeTables make_tables(const ModelConfig& config, const Rope& rope, int positions, Arena& arena);
  const RopeTables& rope_of(const LayerWeights& layer) const { return layer.is_local ? local_rope_ : rope_; }
  Matrix arranged_for(const Weight& weight, const Matrix& input);
  RotateArgs project(const LayerWeights& layer, const Matrix& input, int query_heads, const RowBatch& batch,
                     const KvLayer& kv);

  Shard shard_;
  ModelConfig config_;
  Backend* backend_;
  Collectives* collectives_;
  RopeTables rope_;
  RopeTables local_rope_;
  bool whole_residual_ = true;
  AttentionScratch attention_scratch_;

  Matrix residual_;
  Matrix delta_;
  ProductInput normed_;
  Matrix qkv_;
  ProductInput attended_;
  Matrix gate_up_;
  ProductInput gated_;
  Matrix arranged_;
  Matrix arranged_fp8_;
};

}  // namespace gorgon
