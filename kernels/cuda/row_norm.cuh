#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/device.cuh"

// One block's hold on a row, and the RMSNorm that both the plain kernel and the fused all-reduce run.
namespace gorgon::cuda {

inline constexpr int kRowThreads = 512;

inline int packs_per_thread(int cols) {
  if (cols % kPack != 0) throw std::runtime_error("on a GPU, a model's widths must be multiples of 16");
  return ceil_div(cols, kRowThreads * kPack);
}

// Calls body(slot, column) for each of this thread's packs.
template <int kPacks, class Body>
__device__ __forceinline__ void for_each_pack(int cols, Body body) {
#pragma unroll
  for (int slot = 0; slot < kPacks; ++slot) {
    const int col = (slot * kRowThreads + static_cast<int>(threadIdx.x)) * kPack;
    if (col < cols) body(slot, col);
  }
}

__device__ __forceinline__ float largest_magnitude(float largest, const Eight& values) {
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  return largest;
}

template <class Value>
__device__ __forceinline__ void store_at(std::byte* target, const Value& value) {
  *reinterpret_cast<Value*>(target) = value;
}

// For one row. The loads may come in any order before finish(), so that callers can hide them.
template <class Element, int kPacks, Caching kCaching = Caching::Usual>
class RowNorm {
 public:
  __device__ explicit RowNorm(const NormArgs& args)
      : args_(args), per_col_(reciprocal(static_cast<float>(args.out.cols))) {}

  __device__ __forceinline__ void load_weights() {
    each([&](int slot, int col) { weighted_[slot] = load_floats<kPack>(args_.weight + col); });
  }

  __device__ __forceinline__ void load_residual(int source) {
    with_residual(source, [&]<class Stored>(const Stored* residual) {
      const int cols = args_.starts_residual ? 0 : args_.out.cols;
      Pack<Stored, kPack> packs[kPacks] = {};
      for_each_pack<kPacks>(cols, [&](int slot, int col) {
        packs[slot] = packs[slot].template load<kCaching>(residual + col);
      });
#pragma unroll
      for (int slot = 0; slot < kPacks; ++slot) sums_[slot] = packs[slot].floats();
    });
  }

  __device__ __forceinline__ void add(int slot, const Pack<Element, kPack>& packed) {
    add(slot, packed.floats());
  }

  __device__ __forceinline__ void add(int slot, const Eight& delta) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums_[slot].at[i] += delta.at[i];
  }

  // Calls store(byte offset, pack) for this thread's part of the output, and store_scale() on thread 0.
  template <class Store, class StoreScale>
  __device__ __forceinline__ void finish(int source, Store store, StoreScale store_scale) {
    if (args_.source_rows == nullptr) {
      with_residual(source, [&]<class Stored>(Stored* residual) {
        each([&](int slot, int col) {
          Pack<Stored, kPack>::from(sums_[slot]).template store<kCaching>(residual + col);
        });
      });
    }
    Sums mine{0, 0};
    each([&](int slot, int) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        mine.squares = fmaf(sums_[slot].at[i], sums_[slot].at[i], mine.squares);
        weighted_[slot].at[i] *= sums_[slot].at[i];
      }
      mine.largest = largest_magnitude(mine.largest, weighted_[slot]);
    });
    const Sums all = BlockTeam<kRowThreads>::reduce(mine, [](Sums a, Sums b) {
      return Sums{a.squares + b.squares, fmaxf(a.largest, b.largest)};
    });

    const float norm = rsqrtf(all.squares * per_col_ + args_.epsilon);
    if (args_.out.dtype == DType::FP8) {
      const float scale = fp8_scale(all.largest * norm);
      if (threadIdx.x == 0) store_scale(scale);
      const float factor = norm * reciprocal(scale);
      each([&](int slot, int col) { store(col, Pack<Float8, kPack>::from(weighted_[slot] * factor)); });
    } else {
      each([&](int slot, int col) { store(2 * col, Pack<Element, kPack>::from(weighted_[slot] * norm)); });
    }
  }

 private:
  struct Sums {
    float squares;
    float largest;  // Of value * weight.
  };

  template <class Body>
  __device__ __forceinline__ void each(Body body) const {
    for_each_pack<kPacks>(args_.out.cols, body);
  }

  template <class Body>
  __device__ __forceinline__ void with_residual(int source, Body body) const {
    std::byte* row = settled(args_.residual.row(source));
    if (args_.residual.dtype == DType::F32) return body(reinterpret_cast<float*>(row));
    body(reinterpret_cast<BFloat16*>(row));
  }

  const NormArgs& args_;
  float per_col_;
  Eight weighted_[kPacks];
  Eight sums_[kPacks];
};

}  // namespace gorgon::cuda
