#pragma once

#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/products/product_tiling.h"

namespace gorgon::cuda {

#if GORGON_WGMMA

// The barriers of a product whose weights and inputs pass through rings of their own.
struct RingSignals {
  Barrier weight_full[kMaxProductStages];
  Barrier weight_free[kMaxProductStages];
  Barrier input_full[kMaxProductStages];
  Barrier input_free[kMaxProductStages];
  Barrier exchanged;

  __device__ void init_stage(int stage, int multiplying_warps, int blocks_sharing_inputs = 1) {
    weight_full[stage].init(1);
    input_full[stage].init(1);
    weight_free[stage].init(multiplying_warps);
    input_free[stage].init(multiplying_warps * blocks_sharing_inputs);
  }
};

#endif

}  // namespace gorgon::cuda
