#pragma once

#include "core/tree.h"
#include "kernels/shared/medusa_ops.h"
#include "worker/drafters/drafter.h"
#include "worker/drafters/medusa/medusa_weights.h"
#include "worker/model/model.h"
#include "worker/model/vocab_gather.h"

namespace gorgon {

// Fills the first nodes of a fixed tree with the heads' likeliest tokens.
// It replaces the draft, so it must come first.
class MedusaDrafter : public Drafter {
 public:
  MedusaDrafter(MedusaWeights weights, MedusaTree tree, const Model& model, int max_sequences, Arena& arena,
                Collectives& collectives);

  std::vector<float> node_chances() const override;
  TreeChoice tree_choice() const override { return {widest_, tree_}; }
  void propose(const DraftContext& context) override;

  // This rank's share of the latest proposal's logits: [heads that it used * sequences, vocabulary].
  const Matrix& logits() const { return latest_logits_; }
  const MedusaWeights& weights() const { return weights_; }

 private:
  Matrix run_blocks(const Matrix& hidden, int heads);
  Matrix project(const Matrix& states, int heads);

  MedusaWeights weights_;
  MedusaTree tree_;
  TreeReach widest_;  // That its buffers hold.
  Backend* backend_;
  Collectives* collectives_;
  VocabSplit vocab_;

  const TreeNode* nodes_;
  Matrix hidden_;
  ProductInput input_;
  ChannelShares shares_;
  Matrix products_;  // Of all ranks.
  Matrix states_;
  Matrix logits_;
  Matrix latest_logits_;
  GatheredArray<Candidate> candidates_;
};

// The shape of the Medusa heads that a worker makes up for random weights.
MedusaShape random_medusa_shape(const WorkerOptions& options, const ModelConfig& config);

std::unique_ptr<Drafter> make_medusa_drafter(const DrafterSetup& setup);

}  // namespace gorgon
