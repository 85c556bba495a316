#pragma once

#include "kernels/cuda/fragments.cuh"

namespace gorgon::cuda {

// The products of a warp's heads with the eight keys of a row's tail, on the tensor cores. Quad q loads key
// q, and gets the products of head q % kHeads. Its lanes take turns at runs of eight dimensions.
template <class Element, class Stored, int kHeadDim, int kHeads>
class TailProducts {
 public:
  // It only starts the loads.
  __device__ __forceinline__ TailProducts(const Element* queries, const Stored* my_key) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) keys_[run] = KeyRun::load(my_key + first_dim(run));
    if constexpr (kHeads == 1) {
      queries_[0] = QueryRun::load(queries + lane() * kPack % kHeadDim);
    } else {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        queries_[run] = QueryRun::load(queries + lane() / 4 % kHeads * kHeadDim + first_dim(run));
    }
  }

  // With the keys 2 * (lane % 4) and the next.
  __device__ __forceinline__ Floats<2> multiply() const {
    float sums[2][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint4 query = query_run(run);
      const uint4 key = as_operand(keys_[run]);
      const uint32_t key_pairs[4] = {key.x, key.y, key.z, key.w};
      multiply_fragments<Operand>(sums[0], {query.x, 0, query.y, 0}, key_pairs);
      multiply_fragments<Operand>(sums[1], {query.z, 0, query.w, 0}, key_pairs + 2);
    }
    return {{sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]}};
  }

 private:
  // An FP8 cache is widened to FP16, whatever the model's type.
  using Operand = std::conditional_t<std::is_same_v<Stored, Float8>, half, Element>;
  using KeyRun = Pack<Stored, kPack>;
  using QueryRun = Pack<Element, kPack>;
  static constexpr int kRuns = kHeadDim / (4 * kPack);

  static __device__ int first_dim(int run) { return (4 * run + lane() % 4) * kPack; }

  template <class Source>
  static __device__ __forceinline__ uint4 as_operand(const Pack<Source, kPack>& run) {
    if constexpr (std::is_same_v<Source, Operand>) {
      return run.words[0];
    } else if constexpr (std::is_same_v<Source, Float8>) {
      const uint2 bytes = run.words[0];
      return {widen_fp8_pair(bytes.x), widen_fp8_pair(bytes.x >> 16), widen_fp8_pair(bytes.y),
              widen_fp8_pair(bytes.y >> 16)};
    } else {
      return Pack<Operand, kPack>::from(run.floats()).words[0];
    }
  }

  // A lone head is spread over the lanes, which leaves the registers to its many parts.
  __device__ __forceinline__ uint4 query_run(int run) const {
    if constexpr (kHeads > 1) {
      return as_operand(queries_[run]);
    } else {
      const uint4 mine = as_operand(queries_[0]);
      const auto take = [&](uint32_t pair) { return __shfl_sync(kWholeWarp, pair, first_dim(run) / kPack); };
      return {take(mine.x), take(mine.y), take(mine.z), take(mine.w)};
    }
  }

  KeyRun keys_[kRuns];
  QueryRun queries_[kHeads > 1 ? kRuns : 1];
};

}  // namespace gorgon::cuda
