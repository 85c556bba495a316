#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstring>
#include <numbers>

#include "core/dtype.h"
#include "core/ids.h"
#include "kernels/cuda/queue.h"
#include "kernels/shared/team.h"

// What every kernel needs: programmatic dependent launch (PDL), block-wide reductions, and packed loads and
// stores.
namespace gorgon::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFFU;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// Lets the next kernel start, once every block of this one has said so.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Some block of every kernel must call this, or a later kernel could overtake an earlier one.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A lone warp runs about 400 instructions in a microsecond, so what can be computed before a wait should
// be. This stops the compiler from putting that off until the value is used.
template <class Value>
__device__ __forceinline__ Value settled(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// For global memory.
template <class Element>
__device__ __forceinline__ Element* settled(Element* pointer) {
  return static_cast<Element*>(__cvta_global_to_generic(settled(__cvta_generic_to_global(pointer))));
}

// Of a value that all lanes share. Then the compiler keeps it, and what follows from it, in uniform
// registers.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return __shfl_sync(kWholeWarp, value, 0);
}

// Into L2.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

__device__ __forceinline__ float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

struct FloatMax {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Value>
__device__ __forceinline__ Value shuffle_xor(Value value, int lanes) {
  static_assert(sizeof(Value) % 4 == 0);
  uint32_t words[sizeof(Value) / 4];
  memcpy(words, &value, sizeof(Value));
  for (uint32_t& word : words) word = __shfl_xor_sync(kWholeWarp, word, lanes);
  memcpy(static_cast<void*>(&value), words, sizeof(Value));
  return value;
}

// Over each aligned group of kLanes lanes. With a commutative `combine`, all get the same bits.
template <int kLanes = 32, class Value, class Combine>
__device__ __forceinline__ Value reduce_lanes(Value value, Combine combine) {
#pragma unroll
  for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) value = combine(value, shuffle_xor(value, lanes));
  return value;
}

// The team of kernels/shared/team.h. Its size is a power of two.
template <int kThreads>
struct BlockTeam {
  static constexpr int kWarps = kThreads / 32;

  static constexpr int size() { return kThreads; }
  static __device__ int thread() { return static_cast<int>(threadIdx.x); }
  static __device__ bool leads() { return threadIdx.x == 0; }
  static __device__ void sync() { __syncthreads(); }
  static __device__ uint32_t atomic_add(uint32_t* target, uint32_t value) { return atomicAdd(target, value); }
  static __device__ void atomic_or(uint32_t* target, uint32_t value) { atomicOr(target, value); }

  template <class Value, class Combine>
  static __device__ __forceinline__ Value reduce(Value value, Combine combine) {
    __shared__ uint32_t partial[kWarps][sizeof(Value) / 4];
    __syncwarp();  // Shuffles in a warp that has not come together again are very slow.
    value = reduce_lanes(value, combine);
    __syncthreads();  // The previous reduction may still be reading.
    if (threadIdx.x % 32 == 0) memcpy(partial[threadIdx.x / 32], &value, sizeof(Value));
    __syncthreads();
    memcpy(static_cast<void*>(&value), partial[threadIdx.x % kWarps], sizeof(Value));
    return reduce_lanes<kWarps>(value, combine);
  }
};

using BFloat16 = __nv_bfloat16;
using Float8 = __nv_fp8_e4m3;

__device__ __forceinline__ float2 widen(const float* pair) { return {pair[0], pair[1]}; }
__device__ __forceinline__ float2 widen(const half* pair) {
  return __half22float2(*reinterpret_cast<const half2*>(pair));
}
__device__ __forceinline__ float2 widen(const BFloat16* pair) {
  return __bfloat1622float2(*reinterpret_cast<const __nv_bfloat162*>(pair));
}
__device__ __forceinline__ float2 widen(const Float8* pair) {
  return static_cast<float2>(*reinterpret_cast<const __nv_fp8x2_e4m3*>(pair));
}

__device__ __forceinline__ void narrow(float2 values, float* pair) {
  pair[0] = values.x;
  pair[1] = values.y;
}
__device__ __forceinline__ void narrow(float2 values, half* pair) {
  *reinterpret_cast<half2*>(pair) = __float22half2_rn(values);
}
__device__ __forceinline__ void narrow(float2 values, BFloat16* pair) {
  *reinterpret_cast<__nv_bfloat162*>(pair) = __float22bfloat162_rn(values);
}
__device__ __forceinline__ void narrow(float2 values, Float8* pair) {
  *reinterpret_cast<__nv_fp8x2_e4m3*>(pair) = __nv_fp8x2_e4m3(values);
}

template <int kCount>
struct Floats {
  float at[kCount];

  __device__ __forceinline__ Floats operator*(float factor) const {
    Floats scaled;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scaled.at[i] = at[i] * factor;
    return scaled;
  }
};

// As many 16-bit values as one instruction moves.
inline constexpr int kPack = 8;
using Eight = Floats<kPack>;

enum class Caching { Usual, EvictFirst };

// Neighbouring elements, moved by as few memory instructions as their size allows.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Pack {
  static constexpr int kBytes = sizeof(Element) * kCount;
  using Word = std::conditional_t<
      kBytes == 2, uint16_t,
      std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>;
  Word words[kBytes / sizeof(Word)];

  template <Caching kCaching = Caching::Usual>
  static __device__ __forceinline__ Pack load(const Element* source) {
    if constexpr (kCaching == Caching::Usual) {
      return *reinterpret_cast<const Pack*>(source);
    } else {
      Pack pack;
      for (size_t i = 0; i < kBytes / sizeof(Word); ++i)
        pack.words[i] = __ldcs(reinterpret_cast<const Word*>(source) + i);
      return pack;
    }
  }

  template <Caching kCaching = Caching::Usual>
  __device__ __forceinline__ void store(Element* target) const {
    if constexpr (kCaching == Caching::Usual) {
      *reinterpret_cast<Pack*>(target) = *this;
    } else {
      for (size_t i = 0; i < kBytes / sizeof(Word); ++i)
        __stcs(reinterpret_cast<Word*>(target) + i, words[i]);
    }
  }

  static __device__ __forceinline__ Pack from(const Floats<kCount>& values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      narrow({values.at[i], values.at[i + 1]}, reinterpret_cast<Element*>(&pack) + i);
    return pack;
  }

  __device__ __forceinline__ Floats<kCount> floats() const {
    Floats<kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = widen(reinterpret_cast<const Element*>(this) + i);
      values.at[i] = pair.x;
      values.at[i + 1] = pair.y;
    }
    return values;
  }
};

template <int kCount, class Element>
__device__ __forceinline__ Floats<kCount> load_floats(const Element* source) {
  return Pack<Element, kCount>::load(source).floats();
}

template <int kCount, class Element>
__device__ __forceinline__ void store_floats(Element* target, const Floats<kCount>& values) {
  Pack<Element, kCount>::from(values).store(target);
}

__device__ __forceinline__ float gated(float gate, float up) {
  return gate * reciprocal(1 + power_of_two(-gate * std::numbers::log2e_v<float>)) * up;
}

__device__ __forceinline__ float fp8_scale(float largest) {
  return largest > 0 ? largest * (1 / kFp8Max) : 1;
}

// Stores an FP8 row's scale, and returns what its values must be multiplied by.
__device__ __forceinline__ float set_scale(float* scale, float largest) {
  const float value = fp8_scale(largest);
  if (threadIdx.x == 0) *scale = value;
  return reciprocal(value);
}

inline bool is_16_bit(DType dtype) { return size_of(dtype) == 2; }

// Calls `body` with a value of the C++ type behind a 16-bit DType.
template <class Body>
void with_16_bit_type(DType dtype, Body body) {
  if (!is_16_bit(dtype)) throw std::logic_error("CUDA activations must be bf16 or fp16");
  if (dtype == DType::BF16) return body(BFloat16{});
  body(half{});
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls `body` with the first of the listed constants that is at least `needed`.
template <int kFirst, int... kRest, class Body>
void with_size_for(int needed, Body body) {
  if (needed <= kFirst) return body(Constant<kFirst>{});
  if constexpr (sizeof...(kRest) > 0) {
    with_size_for<kRest...>(needed, body);
  } else {
    throw std::runtime_error("a matrix is too wide for the CUDA kernels");
  }
}

}  // namespace gorgon::cuda
