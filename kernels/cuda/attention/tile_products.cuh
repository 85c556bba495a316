#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/wgmma.cuh"

// Attention's two products for one tile of positions: wgmma on Hopper, mma.sync on other cards.
// In shared memory, keys and values are each [8 positions][head_dim / 64][position][64 dims], swizzled.
namespace gorgon::cuda {

inline constexpr int kPanelDims = 64;

// Of the `chunk`th 16 bytes of a position's vector.
template <int kHeadDim>
__device__ __forceinline__ uint32_t swizzled_offset(int position, int chunk) {
  return (position / 8 * (kHeadDim / kPanelDims) + chunk / 8) * kSwizzleBytes + position % 8 * kLineBytes +
         ((chunk ^ position) & 7) * 16;
}

// Moves an address in an aligned tile by constants, which share no bit with its position and chunk. Written
// as a new swizzled_offset(), every address of a loop would take a register.
template <int kHeadDim>
__device__ __forceinline__ uint32_t swizzled_step(uint32_t address, int positions, int chunks) {
  return (address ^ swizzled_offset<kHeadDim>(positions % 8, chunks % 8)) +
         swizzled_offset<kHeadDim>(positions / 8 * 8, chunks / 8 * 8);
}

using Scores = float[32];  // A warp's 16 x 64.

// Of 16 bytes, those past `bytes` arrive as zeros.
__device__ __forceinline__ void copy_async(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// Four 8 x 8 blocks. Each lane gives the address of one line.
__device__ __forceinline__ void load_fragment(Fragment& fragment, uint32_t line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(line)
               : "memory");
}

// Adds a 16 x 16 block to d[0, 8). `b` holds its two halves of eight columns.
template <class Element>
__device__ __forceinline__ void multiply_block(float* d, const Fragment& a, const Fragment& b) {
  multiply_fragments<Element>(d, a, b);
  multiply_fragments<Element>(d + 4, a, b + 2);
}

// Over the `k`th 16 dimensions. This and the next are one warp's work, by mma.sync.
template <class Element, int kHeadDim>
__device__ __forceinline__ void add_key_slice(Scores& scores, const Fragment& queries, uint32_t keys, int k) {
  const uint32_t first = keys + swizzled_offset<kHeadDim>(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    Fragment b;
    load_fragment(b, swizzled_step<kHeadDim>(first, 16 * n, 2 * k));
    multiply_block<Element>(scores + 8 * n, queries, b);
  }
}

template <class Element, int kCount>
__device__ __forceinline__ void add_values(float (&out)[kCount], const Fragment (&weights)[4],
                                           uint32_t values) {
  const uint32_t first = values + swizzled_offset<2 * kCount>(lane() % 16, lane() / 16);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int n = 0; n < kCount / 8; ++n) {
      Fragment b;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                   : "r"(swizzled_step<2 * kCount>(first, 16 * k, 2 * n))
                   : "memory");
      multiply_block<Element>(out + 8 * n, weights[k], b);
    }
  }
}

#if GORGON_WGMMA

// Both only start their product. await_tile_products() waits for it.
template <class Element, int kSlices>
__device__ __forceinline__ void multiply_keys(Scores& scores, const Fragment (&queries)[kSlices],
                                              uint32_t keys) {
  const uint64_t tile = tile_descriptor(keys, kSlices / 4 * kSwizzleBytes);
  begin_products();
#pragma unroll
  for (int k = 0; k < kSlices; ++k)
    multiply<0>(Element{}, scores, queries[k], advanced(tile, k / 4 * kSwizzleBytes + k % 4 * 32), k > 0);
  commit_products();
}

template <class Element, int kCount>
__device__ __forceinline__ void multiply_values(float (&out)[kCount], Fragment (&weights)[4], uint32_t values,
                                                bool accumulate) {
  constexpr int kGroupBytes = kCount / 32 * kSwizzleBytes;
  const uint64_t tile = tile_descriptor(values, kGroupBytes);
  begin_products();
#pragma unroll
  for (int k = 0; k < 4; ++k)
    multiply<1>(Element{}, out, weights[k], advanced(tile, 2 * k * kGroupBytes), accumulate || k > 0);
  commit_products();
}

template <int kCount>
__device__ __forceinline__ void await_tile_products(float (&results)[kCount]) {
  await_products();
  pin(results);
}

// Keeps the compiler from putting off, past the start of a product, what gives that its operands.
template <int kCount>
__device__ __forceinline__ void settle_operands(float (&out)[kCount], Fragment (&weights)[4]) {
  pin(out);
#pragma unroll
  for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
}

#else

template <class Element, int kSlices>
__device__ __forceinline__ void multiply_keys(Scores& scores, const Fragment (&queries)[kSlices],
                                              uint32_t keys) {
  for (float& score : scores) score = 0;
#pragma unroll
  for (int k = 0; k < kSlices; ++k) add_key_slice<Element, 16 * kSlices>(scores, queries[k], keys, k);
}

template <class Element, int kCount>
__device__ __forceinline__ void multiply_values(float (&out)[kCount], Fragment (&weights)[4], uint32_t values,
                                                bool accumulate) {
  for (float& sum : out) sum = accumulate ? sum : 0;
  add_values<Element>(out, weights, values);
}

template <int kCount>
__device__ __forceinline__ void await_tile_products(float (&)[kCount]) {}

template <int kCount>
__device__ __forceinline__ void settle_operands(float (&)[kCount], Fragment (&)[4]) {}

#endif

}  // namespace gorgon::cuda
