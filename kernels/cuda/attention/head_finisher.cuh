#pragma once

#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tail_products.cuh"

// The end of attention: a row's sinks and tail are added to its span. The arithmetic depends on nothing but
// the row, whichever kernel does it and however many heads a warp takes.
namespace gorgon::cuda {

static_assert(kMaxStepTokens == 8);

template <bool kGeneral>
__device__ __forceinline__ float score_of(float product, ScoreScales scales) {
  return (kGeneral && scales.inner > 0 ? squashed(product, scales) : product) * scales.outer;
}

// This lane's part of it.
template <int kDims>
__device__ __forceinline__ float dot(const Floats<kDims>& a, const Floats<kDims>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

template <int kDims>
__device__ __forceinline__ void add_weighted(Floats<kDims>& sum, float weight, const Floats<kDims>& values) {
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum.at[i] = fmaf(weight, values.at[i], sum.at[i]);
}

// Turns the query back by `positions`. Lanes 16 apart hold the two halves of each pair.
template <int kDims>
__device__ __forceinline__ Floats<kDims> turned_back(Floats<kDims> query, const Rotation* rotations,
                                                     int positions) {
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    const Rotation turn = rotations[(int64_t{positions} * 16 + lane() % 16) * kDims + i];
    query.at[i] =
        query.at[i] * turn.cos + shuffle_xor(query.at[i], 16) * (lane() < 16 ? turn.sin : -turn.sin);
  }
  return query;
}

// `keys` is this lane's place in cell 0.
template <bool kGeneral, int kDims, class Stored>
__device__ __forceinline__ void add_sinks(const AttentionArgs& attention, ScoreScales scales,
                                          const RowInfo& row, const Stored* keys, Floats<kDims> query,
                                          SoftmaxSums& sums, Floats<kDims>& sum) {
  query = turned_back(query, attention.rotations, row.span.begin - row.sink_count);
#pragma unroll 1
  for (int position = 0; position < row.sink_count; ++position) {
    const Stored* key =
        keys + attention.kv.key_offset(cell_of(attention.segments[row.segment].pages, position), 0);
    const MergeFactors factors = merge(
        sums, {score_of<kGeneral>(reduce_lanes(dot(query, load_floats<kDims>(key)), Sum{}), scales), 1});
    sum = sum * factors.earlier;
    add_weighted(sum, factors.later, load_floats<kDims>(key + attention.kv.value_distance()));
  }
}

// What the result takes of all that came before the tail, and of a lane's two cells of it.
struct TailWeights {
  float earlier;
  Floats<2> cells;
};

// For each quad's head, from the sums of all that came before.
template <bool kGeneral>
__device__ __forceinline__ TailWeights weigh_tail(ScoreScales scales, float value_scale, Floats<2> products,
                                                  int tail, SoftmaxSums sums) {
  float scores[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    scores[i] = lane() % 4 * 2 + i < tail ? score_of<kGeneral>(products.at[i], scales) : kMasked;
  const float largest = fmaxf(sums.offset, reduce_lanes<4>(fmaxf(scores[0], scores[1]), FloatMax{}));
  const float carried = factor_of(sums.offset, largest);
  const Floats<2> weights{{factor_of(scores[0], largest), factor_of(scores[1], largest)}};
  const float total = fmaf(sums.total, carried, reduce_lanes<4>(weights.at[0] + weights.at[1], Sum{}));
  const float factor = total == 0 ? 0 : value_scale * reciprocal(total);
  return {carried * factor, weights * factor};
}

// One warp's work on kHeads heads of a row, which share their keys. A lane has kDims of each.
template <class Element, class Stored, int kDims, int kHeads = 1, bool kGeneral = false>
class HeadFinisher {
 public:
  static constexpr int kHeadDim = 32 * kDims;
  using Head = Pack<Element, kDims>;

  struct Tail {
    TailProducts<Element, Stored, kHeadDim, kHeads> products;
    Pack<Stored, kDims> values[kMaxStepTokens];
  };

  // It need not await earlier kernels.
  __device__ __forceinline__ HeadFinisher(const AttentionArgs& attention, int row, int first_head,
                                          int kv_head)
      : attention_(attention),
        row_(attention.rows[row]),
        tail_count_(settled(row_.tail_count)),
        has_sinks_(settled(row_.sink_count) > 0),
        queries_(settled(attention.qkv.row<Element>(row) + first_head * kHeadDim)),
        keys_(settled(static_cast<const Stored*>(attention.kv.data) + kv_head * kPageTokens * kHeadDim)) {
    // Each quad has one cell of the tail. Past its end, any cell will do.
    const auto cell =
        static_cast<uint32_t>(tail_count_ > 0 ? row_.tail[min(lane() / 4, tail_count_ - 1)] : 0);
    my_vector_ = settled(cell / kPageTokens * (2 * attention.kv.kv_heads * kPageTokens) + cell % kPageTokens);
    my_key_ = settled(keys_ + size_t{my_vector_} * kHeadDim);
    values_ = settled(keys_ + attention.kv.value_distance() + lane() * kDims);
  }

  // Part of it may not be written yet, but L2 can fetch the rest.
  __device__ __forceinline__ void prefetch_tail() const {
    prefetch_line(my_key_ + lane() / 2 % 2 * attention_.kv.value_distance() + lane() % 2 * kHeadDim / 2);
  }

  // It only starts the loads, so that the caller's can make the same trip.
  __device__ __forceinline__ Tail load_tail() const {
    Tail tail{{queries_, my_key_}, {}};
#pragma unroll
    for (int i = 0; i < kMaxStepTokens; ++i) {
      const size_t vector = __shfl_sync(kWholeWarp, my_vector_, 4 * i);
      tail.values[i] = Pack<Stored, kDims>::load(values_ + vector * kHeadDim);
    }
    return tail;
  }

  // span_of(head, values) gives the sums and the unnormalized values of that head's span.
  template <class SpanOf>
  __device__ __forceinline__ void finish(const Tail& tail, ScoreScales scales, SpanOf span_of,
                                         Head (&heads)[kHeads]) const {
    const Floats<2> products = tail.products.multiply();
    SoftmaxSums sums{};  // Of the quad's head.
    Floats<kDims> results[kHeads];
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      SoftmaxSums earlier = span_of(head, results[head]);
      if (has_sinks_) {
        add_sinks<kGeneral>(attention_, scales, row_, keys_ + lane() * kDims,
                            load_floats<kDims>(queries_ + head * kHeadDim + lane() * kDims), earlier,
                            results[head]);
      }
      if (lane() / 4 % kHeads == head) sums = earlier;
    }
    const TailWeights weights =
        weigh_tail<kGeneral>(scales, attention_.kv.value_scale, products, tail_count_, sums);
#pragma unroll
    for (int head = 0; head < kHeads; ++head)
      results[head] = results[head] * __shfl_sync(kWholeWarp, weights.earlier, 4 * head);
#pragma unroll
    for (int i = 0; i < kMaxStepTokens; ++i) {
      const Floats<kDims> value = tail.values[i].floats();
#pragma unroll
      for (int head = 0; head < kHeads; ++head)
        add_weighted(results[head], __shfl_sync(kWholeWarp, weights.cells.at[i % 2], 4 * head + i / 2),
                     value);
    }
#pragma unroll
    for (int head = 0; head < kHeads; ++head) heads[head] = Head::from(results[head]);
  }

 private:
  const AttentionArgs& attention_;
  const RowInfo& row_;
  int tail_count_;
  bool has_sinks_;
  const Element* queries_;
  const Stored* keys_;
  uint32_t my_vector_;
  const Stored* my_key_;
  const Stored* values_;
};

// For kernels that finish their own queries, by one warp each. `out` is 16-bit.
template <class Element, class Stored, int kDims>
__device__ __forceinline__ void finish_query(const AttentionArgs& attention, float score_scale, int row,
                                             int head, int kv_head, SoftmaxSums sums,
                                             const Floats<kDims>& values) {
  const HeadFinisher<Element, Stored, kDims> finisher(attention, row, head, kv_head);
  const auto span_of = [&](int, Floats<kDims>& result) {
    result = values;
    return sums;
  };
  Pack<Element, kDims> result[1];
  finisher.finish(finisher.load_tail(), {score_scale, 0}, span_of, result);
  result[0].store(attention.out.row<Element>(row) + (head * 32 + lane()) * kDims);
}

// Those have a block for each segment and KV head, which also clears the padding rows behind its segment.
__device__ __forceinline__ void clear_padding(const AttentionArgs& attention, const SegmentInfo& segment,
                                              int kv_head, int threads) {
  const int next = attention.segment_range.begin + static_cast<int>(blockIdx.y) + 1;
  const int end =
      next < attention.segment_range.end ? attention.segments[next].first_row : attention.row_range.end;
  const int packs = attention.out.cols / attention.kv.kv_heads / kPack;
#pragma unroll 1
  for (int row = segment.first_row + segment.rows; row < end; ++row) {
#pragma unroll 1
    for (auto pack = static_cast<int>(threadIdx.x); pack < packs; pack += threads)
      attention.out.row<uint4>(row)[kv_head * packs + pack] = {};
  }
}

}  // namespace gorgon::cuda
