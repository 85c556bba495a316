#pragma once

#include "kernels/cuda/device.cuh"

// Split-K between the blocks of a cluster, in the order that KSplit describes.
namespace gorgon::cuda {

// Where block `owner` receives the sums of block `part`.
__device__ __forceinline__ int slot_of_part(int part, int owner) { return part < owner ? part : part - 1; }

// other(slot) gives what the other blocks sent.
template <int kParts, class Other>
__device__ __forceinline__ float add_parts(float own, int own_part, Other other) {
  if constexpr (kParts == 2) {
    return own + other(0);
  } else {
    const float first_two = other(0) + (own_part < 2 ? own : other(1));
    const float third = own_part < 2 ? other(1) : own_part == 2 ? own : other(2);
    return first_two + third + (own_part == 3 ? own : other(2));
  }
}

}  // namespace gorgon::cuda
