#pragma once

#include "kernels/cuda/attention/rotate.cuh"
#include "kernels/cuda/attention/span_blocks.cuh"
#include "kernels/cuda/fragments.cuh"

// A thread's share of its two queries, as the tensor cores' left operand.
namespace gorgon::cuda {

template <class Element, int kHeadDim, bool kFp8>
__device__ __forceinline__ void load_queries(const Matrix& qkv, const Query (&queries)[2],
                                             Fragment (&fragments)[kHeadDim / 16]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Query& query = queries[side];
    const uint32_t* pairs = qkv.row<uint32_t>(max(query.row, 0)) + query.head * kHeadDim / 2;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const int pair = kFp8 ? fp8_first_dim(i / 2) / 2 + i % 2 : 4 * i + static_cast<int>(threadIdx.x % 4);
      fragments[i / 2][i % 2 * 2 + side] = query.row < 0 ? 0 : pairs[pair];
    }
  }
  // An FP8 cache is widened to FP16, whatever the model's type.
  if (kFp8 && qkv.dtype == DType::BF16) {
    for (Fragment& fragment : fragments) {
      for (uint32_t& pair : fragment) {
        pair = pack_pair<half>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U));
      }
    }
  }
}

// Gives such fragments, in a 16-bit cache's order, the bits that rotate_slice() would have stored.
template <class Element, int kHeadDim>
class QueryTurns {
 public:
  __device__ __forceinline__ void load(const RotateArgs& args, const Query (&queries)[2], int sides) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side >= sides) break;
      const int64_t position = args.rows[max(queries[side].row, 0)].position;
      const Rotation* first = args.rotations + position * (kHeadDim / 2) + threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) turns_[side][i] = load_floats<4>(&first[8 * i].cos);
    }
  }

  __device__ __forceinline__ void apply(Fragment (&fragments)[kHeadDim / 16], int sides) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side >= sides) break;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        uint32_t& low = fragments[i / 2][i % 2 * 2 + side];
        uint32_t& high = fragments[(kPairs + i) / 2][i % 2 * 2 + side];
        const Floats<2> first = Pack<Element, 2>{{low}}.floats();
        const Floats<2> second = Pack<Element, 2>{{high}}.floats();
        const Floats<4>& turn = turns_[side][i];
        const float2 even = rotated(first.at[0], second.at[0], turn.at[0], turn.at[1]);
        const float2 odd = rotated(first.at[1], second.at[1], turn.at[2], turn.at[3]);
        low = pack_pair<Element>(even.x, odd.x);
        high = pack_pair<Element>(even.y, odd.y);
      }
    }
  }

 private:
  static constexpr int kPairs = kHeadDim / 16;  // In each half.
  Floats<4> turns_[2][kPairs];
};

}  // namespace gorgon::cuda
