#pragma once

#include "tools/train/draft_vocabulary.h"
#include "tools/train/head_pass.h"
#include "tools/train/recurrent/trained_linear.h"
#include "worker/drafters/recurrent/plain_norm.h"

namespace gorgon {

// The heads of gated_weights.h along each example's true path, and the way back through all its depths.
// Head k is depth k.
class RecurrentPass : public HeadPass {
 public:
  RecurrentPass(const GatedShape& shape, int rows, const DraftVocabulary& vocabulary, const Model& model,
                Backend& backend, Collectives& collectives);

  void load(const Matrix& states, std::span<const Example> examples) override;
  void keep_gradient(int depth, const Matrix& gradient) const;
  // Once every depth has its gradient, readies every layer for its update.
  void go_back() const;

  // The input layer, which reads [norm(h); norm(e); s]; each block's [gates; ups] and down; the output layer.
  const std::vector<TrainedLinear>& layers() const { return layers_; }
  const TrainedLinear& gate_up(int block) const { return layers_[1 + 2 * block]; }
  const TrainedLinear& down(int block) const { return layers_[2 + 2 * block]; }

 private:
  // These hold the rows of all depths.
  struct Stage {  // Before each block, and after the last.
    Matrix residual;
    Matrix normed;
    Matrix gradient;  // Of the residual.
  };
  struct Block {
    Matrix product;
    Matrix product_gradient;
    Matrix gated;
  };

  void predict(int depth, const Matrix& logits) override;
  void join_inputs(int depth) const;
  void go_back(int depth) const;
  Range rows_of(int depth) const { return {depth * rows(), (depth + 1) * rows()}; }

  const Model* model_;
  Matrix projection_;
  RowInfo* tokens_;  // [depth, row]: the newest on the path.
  Matrix joined_;
  Matrix output_gradient_;
  std::vector<Stage> stages_;
  std::vector<Block> blocks_;
  std::vector<TrainedLinear> layers_;

  // These hold one depth's.
  PlainNorm wide_norm_;
  PlainNorm norm_;
  Matrix wide_;
  Matrix delta_;
  Matrix normed_gradient_;
  Matrix gated_gradient_;
  Matrix state_gradient_;  // From the next depth.
};

}  // namespace gorgon
