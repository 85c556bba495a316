#pragma once

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/wgmma.cuh"

// Attention's two products for one tile of positions: wgmma on Hopper, mma.sync on other cards.
// In shared memory, keys and values are each [head_dim / 64][position][64 dims], swizzled.
namespace gorgon::cuda {

inline constexpr int kPanelDims = 64;
inline constexpr int kPanelBytes = kAttentionTile * kLineBytes;

// Of the `chunk`th 16 bytes of a position's vector.
__device__ __forceinline__ uint32_t swizzled_offset(int position, int chunk) {
  return chunk / 8 * kPanelBytes + position * kLineBytes + ((chunk ^ position) & 7) * 16;
}

using Accumulators = float[32];  // A warp's 16 x 64.

#if GORGON_WGMMA

template <class Element, int kSlices, class Meanwhile>
__device__ __forceinline__ void multiply_keys(Accumulators& scores, const Fragment (&queries)[kSlices],
                                              uint32_t keys, Meanwhile meanwhile) {
  const uint64_t tile = tile_descriptor(keys, kSwizzleBytes);
  pin(scores);
  begin_products();
#pragma unroll
  for (int k = 0; k < kSlices; ++k) {
    multiply<0>(Element{}, scores, queries[k], advanced(tile, k / 4 * kPanelBytes + k % 4 * 32), k > 0);
  }
  finish_products(meanwhile);
  pin(scores);
}

template <class Element, int kPanels>
__device__ __forceinline__ void multiply_values(Accumulators (&out)[kPanels], Fragment (&weights)[4],
                                                uint32_t values) {
  const uint64_t tile = tile_descriptor(values, kSwizzleBytes);
  for (Accumulators& panel : out) pin(panel);
  for (Fragment& fragment : weights) {
    for (uint32_t& word : fragment) asm volatile("" : "+r"(word)::"memory");
  }
  begin_products();
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      multiply<1>(Element{}, out[panel], weights[k],
                  advanced(tile, panel * kPanelBytes + k * 16 * kLineBytes), true);
    }
  }
  finish_products();
  for (Accumulators& panel : out) pin(panel);
}

#else

// Adds a 16 x 16 block to d[0, 8). `b` holds its two halves of eight columns.
template <class Element>
__device__ __forceinline__ void multiply_block(float* d, const Fragment& a, const Fragment& b) {
  multiply_fragments<Element>(d, a, b);
  multiply_fragments<Element>(d + 4, a, b + 2);
}

template <class Element, int kSlices, class Meanwhile>
__device__ __forceinline__ void multiply_keys(Accumulators& scores, const Fragment (&queries)[kSlices],
                                              uint32_t keys, Meanwhile meanwhile) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
  meanwhile();
  for (float& score : scores) score = 0;
#pragma unroll
  for (int k = 0; k < kSlices; ++k) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      Fragment b;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(keys + swizzled_offset(16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2))
                   : "memory");
      multiply_block<Element>(scores + 8 * n, queries[k], b);
    }
  }
}

template <class Element, int kPanels>
__device__ __forceinline__ void multiply_values(Accumulators (&out)[kPanels], Fragment (&weights)[4],
                                                uint32_t values) {
  const int lane = static_cast<int>(threadIdx.x) % 32;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = 0; n < 4 * kPanels; ++n) {
      Fragment b;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(values + swizzled_offset(16 * k + lane % 16, 2 * n + lane / 16))
                   : "memory");
      multiply_block<Element>(out[n / 4] + 8 * (n % 4), weights[k], b);
    }
  }
}

#endif

}  // namespace gorgon::cuda
