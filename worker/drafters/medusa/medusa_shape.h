#pragma once

namespace gorgon {

// What decides the size of a set of heads.
struct MedusaShape {
  int heads = 0;
  int blocks = 1;
  int own_projections = 0;   // 0: the model's lm_head serves; 1: one for all heads; else one for each.
  int draft_vocab_size = 0;  // 0: the model's.
  bool fp8 = false;          // As stored.

  bool operator==(const MedusaShape&) const = default;
};

}  // namespace gorgon
