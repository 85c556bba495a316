#pragma once

#include "kernels/cuda/device.cuh"

// A warp's tensor-core operands, which every card since Ampere holds in registers as pairs of 16-bit values.
namespace gorgon::cuda {

using Fragment = uint32_t[4];  // 16 x 16 of the left operand.

template <class Element>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  return Pack<Element, 2>::from({{first, second}}).words[0];
}

// Of an 8 x 8 block, in which lane l holds columns 2 * (l % 4) and the next of row l / 4.
template <class Element>
__device__ __forceinline__ uint32_t transposed_pair(float first, float second) {
  uint32_t pair;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
               : "=r"(pair)
               : "r"(pack_pair<Element>(first, second)));
  return pair;
}

// From the low two bytes, to FP16.
__device__ __forceinline__ uint32_t widen_fp8_pair(uint32_t bytes) {
  const __half2_raw wide = __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(bytes), __NV_E4M3);
  uint32_t pair;
  memcpy(&pair, &wide, sizeof(pair));
  return pair;
}

// d[0, 4) += a * b[0, 2), which is 16 x 8.
template <class Element>
__device__ __forceinline__ void multiply_fragments(float* d, const Fragment& a, const uint32_t* b) {
  // clang-format off
#define GORGON_MMA(name)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32"              \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                   \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  // clang-format on
  if constexpr (std::is_same_v<Element, half>) {
    GORGON_MMA("f16");
  } else {
    GORGON_MMA("bf16");
  }
#undef GORGON_MMA
}

}  // namespace gorgon::cuda
