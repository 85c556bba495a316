#pragma once

#include "kernels/cuda/fragments.cuh"

// Hopper's warpgroup products (wgmma), on shared-memory tiles of 128-byte lines in the 128-byte swizzle.
// A thread's accumulator 4 * j + i is row lane / 4 + 8 * (i / 2) of its warp's 16, and column
// 8 * j + 2 * (lane % 4) + i % 2, just as with mma.sync.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define GORGON_WGMMA 1
#elif __CUDA_ARCH__ == 900
#error "For Hopper, CMAKE_CUDA_ARCHITECTURES must name 90a, not 90 or native"
#else
#define GORGON_WGMMA 0
#endif

namespace gorgon::cuda {

inline constexpr int kWarpgroup = 128;
inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;  // The pattern's period, to which tiles are aligned.

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The kernel must be launched with kSwizzleBytes to spare.
__device__ __forceinline__ uint32_t aligned_dynamic_shared() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return settled(round_up<uint32_t>(shared_address(dynamic_shared), kSwizzleBytes));
}

#if GORGON_WGMMA

// `group_stride` is the distance from eight lines to the next eight.
__device__ __forceinline__ uint64_t tile_descriptor(uint32_t address, uint32_t group_stride) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{group_stride >> 4} << 32 | uint64_t{kSwizzleBytes >> 4} << 16 |
         (address & 0x3FFFF) >> 4;
}

__device__ __forceinline__ uint64_t advanced(uint64_t descriptor, uint32_t bytes) {
  return descriptor + (bytes >> 4);
}

// The compiler cannot see that products write their accumulators late. This keeps its uses in order.
template <int kCount>
__device__ __forceinline__ void pin(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& value : accumulators) asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <class Meanwhile>
__device__ __forceinline__ void finish_products(Meanwhile meanwhile) {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

__device__ __forceinline__ void finish_products() {
  finish_products([] {});
}

// clang-format off
#define GORGON_OUT4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define GORGON_OUT8(d, i) GORGON_OUT4(d, i), GORGON_OUT4(d, i + 4)
#define GORGON_OUT16(d, i) GORGON_OUT8(d, i), GORGON_OUT8(d, i + 8)
#define GORGON_OUT32(d, i) GORGON_OUT16(d, i), GORGON_OUT16(d, i + 16)
#define GORGON_REGS4 "%0,%1,%2,%3"
#define GORGON_REGS8 GORGON_REGS4 ",%4,%5,%6,%7"
#define GORGON_REGS16 GORGON_REGS8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define GORGON_REGS32 GORGON_REGS16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// d = (accumulate ? d : 0) + a * b^T, over 32 bytes of K, with both tiles in shared memory.
#define GORGON_PRODUCT(Type, count, shape, layouts, a, b, flag)                                                \
  __device__ __forceinline__ void multiply(Type, float (&d)[count], uint64_t left, uint64_t right, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " flag ", 0;\n"                                             \
                 "wgmma.mma_async.sync.aligned." shape " {" GORGON_REGS##count "}, " a ", " b ", p, 1, 1" layouts ";\n}" \
                 : GORGON_OUT##count(d, 0) : "l"(left), "l"(right), "r"(int{accumulate}));                     \
  }
#define GORGON_PRODUCTS(count, n, a, b, flag)                                          \
  GORGON_PRODUCT(BFloat16, count, "m64n" #n "k16.f32.bf16.bf16", ", 0, 0", a, b, flag) \
  GORGON_PRODUCT(half, count, "m64n" #n "k16.f32.f16.f16", ", 0, 0", a, b, flag)       \
  GORGON_PRODUCT(Float8, count, "m64n" #n "k32.f32.e4m3.e4m3", "", a, b, flag)
GORGON_PRODUCTS(4, 8, "%4", "%5", "%6")
GORGON_PRODUCTS(8, 16, "%8", "%9", "%10")
GORGON_PRODUCTS(16, 32, "%16", "%17", "%18")
GORGON_PRODUCTS(32, 64, "%32", "%33", "%34")

// The same with `a` in registers, for 64 columns. With kByLine, b's lines run along the columns, not K.
#define GORGON_REGISTER_PRODUCT(Type, name)                                                                    \
  template <int kByLine>                                                                                       \
  __device__ __forceinline__ void multiply(Type, float (&d)[32], const Fragment& a, uint64_t b, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\n"                                                  \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." name "." name                                   \
                 " {" GORGON_REGS32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;\n}"                              \
                 : GORGON_OUT32(d, 0)                                                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}), "n"(kByLine));    \
  }
GORGON_REGISTER_PRODUCT(BFloat16, "bf16")
GORGON_REGISTER_PRODUCT(half, "f16")
// clang-format on

#endif

}  // namespace gorgon::cuda
