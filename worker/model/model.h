#pragma once

#include "comm/collectives.h"
#include "worker/model/kv_cache.h"
#include "worker/model/weights.h"

namespace gorgon {

// Segments of one kind, which attention takes in one call.
struct SegmentGroup {
  Range segments;
  Range rows;
  int longest = 0;
  bool spans_only = false;
};

// The rows of one forward pass, in backend memory. Counts include padding.
struct RowBatch {
  const RowInfo* rows = nullptr;
  const SegmentInfo* segments = nullptr;
  const int32_t* sampled_sources = nullptr;
  SegmentGroup trees;
  SegmentGroup chains;  // After the trees.
  int sampled_count = 0;

  int row_count() const { return chains.rows.end; }
  int segment_count() const { return chains.segments.end; }
};

// Activations in whichever form the next weight multiplies: FP8 for an FP8 weight, else as they are.
class ProductInput {
 public:
  ProductInput(int rows, int cols, DType activations, Arena& arena)
      : plain_(arena.matrix(rows, cols, activations)), quantized_(arena.matrix(rows, cols, DType::FP8)) {}

  Matrix for_weight(const Matrix& weight, int rows) const {
    return (weight.dtype == DType::FP8 ? quantized_ : plain_).first(rows);
  }

  // `values`, converted if the weight needs that.
  Matrix from(Backend& backend, const Matrix& values, const Matrix& weight) const;

 private:
  Matrix plain_;
  Matrix quantized_;
};

// A matrix for all_reduce, in the memory where that is fastest.
Matrix summed_matrix(int rows, int cols, DType dtype, Arena& arena, Collectives& collectives);

// One rank's share of the forward pass, the same code for every backend.
class Model {
 public:
  Model(const ModelConfig& config, const Shard& shard, const Precision& precision, ModelWeights weights,
        int max_rows, int max_positions, Arena& arena, Collectives& collectives);

  // Stores every row's KV. Returns the sampled rows' hidden states after the final norm, whole on
  // every rank and valid until the next call.
  Matrix forward(const RowBatch& batch, const KvCache& cache);

  const ModelConfig& config() const { return config_; }
  const Shard& shard() const { return shard_; }
  const Precision& precision() const { return precision_; }
  // The weights that every forward pass and its logits must read.
  size_t streamed_bytes() const;
  const Matrix& lm_head() const { return weights_.lm_head; }

 private:
  // Both add `delta_` to the residual first, and leave their own output there.
  void attention_block(int layer_index, const RowBatch& batch, const KvCache& cache);
  void mlp_block(const LayerWeights& layer, int rows);
  NormArgs norm_args(const float* weight, int rows, const Matrix& out) const;

  ModelConfig config_;
  Shard shard_;
  Precision precision_;
  ModelWeights weights_;
  Backend* backend_;
  Collectives* collectives_;
  const Rotation* rotations_;

  Matrix residual_;
  Matrix delta_;
  ProductInput normed_;
  Matrix qkv_;
  ProductInput attended_;
  Matrix gate_up_;
  ProductInput gated_;
  Matrix hidden_;
};

}  // namespace gorgon
