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

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(128) char block_memory[];
  return block_memory;
}

// The kernel must be launched with kSwizzleBytes to spare.
__device__ __forceinline__ uint32_t aligned_dynamic_shared() {
  return settled(round_up<uint32_t>(shared_address(dynamic_shared()), kSwizzleBytes));
}

// The compiler cannot see that products write their accumulators late. This keeps its uses in order.
template <int kCount>
__device__ __forceinline__ void pin(float (&accumulators)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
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

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until only the latest kPending commits are still running.
template <int kPending = 0>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define GORGON_OUT4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define GORGON_OUT8(d, i) GORGON_OUT4(d, i), GORGON_OUT4(d, i + 4)
#define GORGON_OUT16(d, i) GORGON_OUT8(d, i), GORGON_OUT8(d, i + 8)
#define GORGON_OUT32(d, i) GORGON_OUT16(d, i), GORGON_OUT16(d, i + 16)
#define GORGON_OUT64(d, i) GORGON_OUT32(d, i), GORGON_OUT32(d, i + 32)
#define GORGON_OUT72(d, i) GORGON_OUT64(d, i), GORGON_OUT8(d, i + 64)
#define GORGON_OUT80(d, i) GORGON_OUT72(d, i), GORGON_OUT8(d, i + 72)
#define GORGON_OUT88(d, i) GORGON_OUT80(d, i), GORGON_OUT8(d, i + 80)
#define GORGON_OUT96(d, i) GORGON_OUT88(d, i), GORGON_OUT8(d, i + 88)
#define GORGON_OUT112(d, i) GORGON_OUT96(d, i), GORGON_OUT16(d, i + 96)
#define GORGON_OUT120(d, i) GORGON_OUT112(d, i), GORGON_OUT8(d, i + 112)
#define GORGON_OUT128(d, i) GORGON_OUT112(d, i), GORGON_OUT16(d, i + 112)
#define GORGON_REGS4 "%0,%1,%2,%3"
#define GORGON_REGS8 GORGON_REGS4 ",%4,%5,%6,%7"
#define GORGON_REGS16 GORGON_REGS8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define GORGON_REGS32 GORGON_REGS16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GORGON_REGS64 GORGON_REGS32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GORGON_REGS72 GORGON_REGS64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define GORGON_REGS80 GORGON_REGS72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define GORGON_REGS88 GORGON_REGS80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define GORGON_REGS96 GORGON_REGS88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define GORGON_REGS112 GORGON_REGS96 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define GORGON_REGS120 GORGON_REGS112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define GORGON_REGS128 GORGON_REGS120 ",%120,%121,%122,%123,%124,%125,%126,%127"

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
GORGON_PRODUCTS(64, 128, "%64", "%65", "%66")
GORGON_PRODUCTS(72, 144, "%72", "%73", "%74")
GORGON_PRODUCTS(80, 160, "%80", "%81", "%82")
GORGON_PRODUCTS(88, 176, "%88", "%89", "%90")
GORGON_PRODUCTS(96, 192, "%96", "%97", "%98")
GORGON_PRODUCTS(112, 224, "%112", "%113", "%114")
GORGON_PRODUCTS(120, 240, "%120", "%121", "%122")
GORGON_PRODUCTS(128, 256, "%128", "%129", "%130")

// The same with `a` in registers. With kByLine, b's lines run along the columns, not K.
#define GORGON_REGISTER_PRODUCT(Type, count, shape, a, b, flag, by_line)                                       \
  template <int kByLine>                                                                                       \
  __device__ __forceinline__ void multiply(Type, float (&d)[count], const Fragment& left, uint64_t right, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " flag ", 0;\n"                                             \
                 "wgmma.mma_async.sync.aligned." shape " {" GORGON_REGS##count "}, {" a "}, " b ", p, 1, 1, " by_line ";\n}" \
                 : GORGON_OUT##count(d, 0)                                                                     \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int{accumulate}), "n"(kByLine)); \
  }
#define GORGON_REGISTER_PRODUCTS(count, n, a, b, flag, by_line)                                \
  GORGON_REGISTER_PRODUCT(BFloat16, count, "m64n" #n "k16.f32.bf16.bf16", a, b, flag, by_line) \
  GORGON_REGISTER_PRODUCT(half, count, "m64n" #n "k16.f32.f16.f16", a, b, flag, by_line)
GORGON_REGISTER_PRODUCTS(32, 64, "%32,%33,%34,%35", "%36", "%37", "%38")
GORGON_REGISTER_PRODUCTS(64, 128, "%64,%65,%66,%67", "%68", "%69", "%70")

#define GORGON_REGISTER_FP8_PRODUCT(count, n, a, b, flag)                                                      \
  __device__ __forceinline__ void multiply(Float8, float (&d)[count], const Fragment& left, uint64_t right, bool accumulate) { \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " flag ", 0;\n"                                             \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" GORGON_REGS##count "}, {" a "}, " b ", p, 1, 1;\n}" \
                 : GORGON_OUT##count(d, 0)                                                                     \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(int{accumulate}));  \
  }
GORGON_REGISTER_FP8_PRODUCT(4, 8, "%4,%5,%6,%7", "%8", "%9")
GORGON_REGISTER_FP8_PRODUCT(8, 16, "%8,%9,%10,%11", "%12", "%13")
GORGON_REGISTER_FP8_PRODUCT(16, 32, "%16,%17,%18,%19", "%20", "%21")
GORGON_REGISTER_FP8_PRODUCT(32, 64, "%32,%33,%34,%35", "%36", "%37")
GORGON_REGISTER_FP8_PRODUCT(64, 128, "%64,%65,%66,%67", "%68", "%69")
// clang-format on

#endif

}  // namespace gorgon::cuda
