#include "kernels/cuda/attention/online_softmax.cuh"

// Merges a row's splits, and adds its tail and sinks. A warp takes one head, or in large steps four that
// share their keys. Either way, the arithmetic depends on nothing but the row.
namespace gorgon::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kSharingHeads = 4;
static_assert(kMaxStepTokens == 8);

struct FinishArgs {
  AttentionArgs attention;
  AttentionParts parts;
  ScoreScales scales;
};

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }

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

// Sums eight values over the warp at once. Lanes 4 * i to 4 * i + 3 get the ith.
__device__ __forceinline__ float sum_eight(float (&values)[8]) {
#pragma unroll
  for (int kept = 4; kept > 0; kept /= 2) {
    const bool upper = (lane() & 4 * kept) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      values[i] = (upper ? values[i + kept] : values[i]) +
                  shuffle_xor(upper ? values[i] : values[i + kept], 4 * kept);
    }
  }
  return reduce_lanes<4>(values[0], Sum{});
}

template <class Combine>
__device__ __forceinline__ float over_tail(float value, Combine combine) {
#pragma unroll
  for (int lanes = 4; lanes < 32; lanes *= 2) value = combine(value, shuffle_xor(value, lanes));
  return value;
}

template <int kDims>
__device__ __forceinline__ void add_weighted(Floats<kDims>& sum, float weight, const Floats<kDims>& values) {
#pragma unroll
  for (int i = 0; i < kDims; ++i) sum.at[i] = fmaf(weight, values.at[i], sum.at[i]);
}

// One bit for each part that holds a tile of the span. The others may have written nothing.
__device__ __forceinline__ uint32_t written_parts(Range span, Splits parts) {
  return __ballot_sync(
      kWholeWarp, lane() < parts.count && span.size() > 0 && first_start_of(span, lane(), parts) < span.end);
}

// What merge() gives part by part. Each lane brings one part's sums, and works out its factors.
template <int kDims, int kParts>
__device__ __forceinline__ SoftmaxSums merge_parts(SoftmaxSums mine, uint32_t written,
                                                   const Floats<kDims> (&parts)[kParts],
                                                   Floats<kDims>& merged) {
  if constexpr (kParts == 1) {
    merged = parts[0];
    return mine;
  }
  SoftmaxSums sums{kMasked, 0};
  float my_offset = kMasked;  // The common one, once this lane's part is in.
  float earlier = 1;
  int moves = 0;
  // No part before one that moves the offset can move it again.
  while (const uint32_t ahead = __ballot_sync(kWholeWarp, mine.offset > sums.offset + kMergeSlack)) {
    const int first = __ffs(static_cast<int>(ahead)) - 1;
    const float carried = follow(sums.offset, __shfl_sync(kWholeWarp, mine.offset, first), kMergeSlack);
    if (lane() == first) earlier = carried;
    if (lane() >= first) my_offset = sums.offset;
    ++moves;
  }
  const float later = factor_of(mine.offset, my_offset);
  merged = {};
  const auto add_all = [&](bool rescales) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part % 4 == 0 && part > 0 && written >> part == 0) break;
      if (rescales) {
        const float carried = __shfl_sync(kWholeWarp, earlier, part);
        merged = merged * carried;
        sums.total *= carried;
      }
      const float factor = __shfl_sync(kWholeWarp, later, part);
      add_weighted(merged, factor, parts[part]);
      sums.total = fmaf(__shfl_sync(kWholeWarp, mine.total, part), factor, sums.total);
    }
  };
  if (moves > 1) {  // The first finds nothing to rescale.
    add_all(true);
  } else {
    add_all(false);
  }
  return sums;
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
__device__ __forceinline__ void add_sinks(const FinishArgs& args, const RowInfo& row, const Stored* keys,
                                          Floats<kDims> query, SoftmaxSums& sums, Floats<kDims>& sum) {
  const AttentionArgs& attention = args.attention;
  query = turned_back(query, attention.rotations, row.span.begin - row.sink_count);
#pragma unroll 1
  for (int position = 0; position < row.sink_count; ++position) {
    const Stored* key =
        keys + attention.kv.key_offset(cell_of(attention.segments[row.segment].pages, position), 0);
    const MergeFactors factors = merge(
        sums, {score_of<kGeneral>(reduce_lanes(dot(query, load_floats<kDims>(key)), Sum{}), args.scales), 1});
    sum = sum * factors.earlier;
    add_weighted(sum, factors.later, load_floats<kDims>(key + attention.kv.value_distance()));
  }
}

// FP8 output needs all of a row's heads in one block. It has the bits that convert() makes of 16-bit output.
template <class Element, int kDims, int kHeads>
__device__ __forceinline__ void store_heads(const Matrix& out, int row, int col,
                                            const Pack<Element, kDims> (&heads)[kHeads]) {
  if (out.dtype != DType::FP8) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head)
      heads[head].store(out.row<Element>(row) + col + head * 32 * kDims);
    return;
  }
  __shared__ float warps[kMostWarps];
  float largest = 0;
#pragma unroll
  for (const auto& head : heads) {
    for (const float value : head.floats().at) largest = fmaxf(largest, fabsf(value));
  }
  // Magnitudes order as their bits do.
  const auto warp_max = [](float value) {
    return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(value)));
  };
  largest = warp_max(largest);
  if (lane() == 0) warps[threadIdx.x / 32] = largest;
  __syncthreads();
  const float factor = set_scale(out.scales + row, warp_max(lane() * 32U < blockDim.x ? warps[lane()] : 0));
#pragma unroll
  for (int head = 0; head < kHeads; ++head)
    store_floats(out.row<Float8>(row) + col + head * 32 * kDims, heads[head].floats() * factor);
}

constexpr int finish_registers(int dims, int parts, int heads) {
  if (dims > 4) return parts == 1 ? 128 : 255;
  return heads * parts == 1 ? 64 : parts == 4 ? 80 : 128;
}

template <class Element, class Stored, int kDims, int kParts, int kHeads, bool kGeneral = false>
__global__ void __maxnreg__(finish_registers(kDims, kParts, kHeads))
    finish_kernel(const __grid_constant__ FinishArgs args) {
  using StoredPack = Pack<Stored, kDims>;
  constexpr int kHeadDim = 32 * kDims;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const KvLayer& kv = attention.kv;
  const int first_head = static_cast<int>((blockIdx.y * blockDim.x + threadIdx.x) / 32) * kHeads;
  if (first_head >= attention.query_heads) return;
  const int row = attention.row_range.begin + static_cast<int>(blockIdx.x);
  const int col = first_head * kHeadDim + lane() * kDims;
  const RowInfo& info = attention.rows[row];
  const int tail = settled(info.tail_count);
  const bool has_sinks = settled(info.sink_count) > 0;
  const uint32_t written = written_parts(info.span, {args.parts.count, args.parts.splits.run_bits});
  const Stored* keys =
      settled(static_cast<const Stored*>(kv.data) +
              kv.key_offset(0, first_head / (attention.query_heads / kv.kv_heads)) + lane() * kDims);
  const auto my_tail_vector =
      settled(static_cast<uint32_t>(kv.key_offset(info.tail[lane() % kMaxStepTokens], 0) / kHeadDim));
  const int64_t first_part = args.parts.index(attention, row, first_head, 0);
  const int my_part = kParts == 1 ? 0 : lane();
  const SoftmaxSums* my_sums = settled(args.parts.sums + first_part + my_part);
  const float* part_values = settled(args.parts.values + first_part * kHeadDim + lane() * kDims);
  const Element* query_place = settled(attention.qkv.row<Element>(row) + col);
  // Part of the tail is not written yet, but L2 can fetch the rest. Large steps keep the memory busy anyway.
  if (kParts > 1 && lane() % kMaxStepTokens < tail) {
    const Stored* vector =
        keys - lane() * kDims + size_t{my_tail_vector} * kHeadDim + lane() / 16 * kv.value_distance();
    asm volatile("prefetch.global.L2 [%0];" ::"l"(vector + lane() / 8 % 2 * kHeadDim / 2));
  }
  await_earlier_kernels();

  // All loads first, so that they make one trip. With several heads, there is one part.
  Pack<Element, kDims> heads[kHeads];
  SoftmaxSums part_sums[kHeads];
  Floats<kDims> parts[kHeads][kParts];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    heads[head] = Pack<Element, kDims>::load(query_place + head * kHeadDim);
    part_sums[head] = (written >> my_part & 1) != 0 ? my_sums[head] : SoftmaxSums{kMasked, 0};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      parts[head][part] = (written >> part & 1) != 0
                              ? load_floats<kDims>(part_values + (head + part) * kHeadDim)
                              : Floats<kDims>{};
    }
  }
  StoredPack tail_keys[kMaxStepTokens] = {};
  StoredPack tail_values[kMaxStepTokens] = {};
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    const Stored* key = keys + size_t{__shfl_sync(kWholeWarp, my_tail_vector, i)} * kHeadDim;
    if (i >= tail) continue;
    tail_keys[i] = StoredPack::load(key);
    tail_values[i] = StoredPack::load(key + kv.value_distance());
  }

  float weights[kHeads];
  float totals[kHeads];
  Floats<kDims> results[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const Floats<kDims> query = heads[head].floats();
    float products[kMaxStepTokens];
#pragma unroll
    for (int i = 0; i < kMaxStepTokens; ++i) products[i] = dot(query, tail_keys[i].floats());
    const float product = sum_eight(products);
    const float score = lane() / 4 < tail ? score_of<kGeneral>(product, args.scales) : kMasked;
    SoftmaxSums sums = merge_parts(part_sums[head], written, parts[head], results[head]);
    if (has_sinks) add_sinks<kGeneral>(args, info, keys, query, sums, results[head]);

    const float largest = fmaxf(sums.offset, over_tail(score, FloatMax{}));
    const float carried = factor_of(sums.offset, largest);
    weights[head] = factor_of(score, largest);
    totals[head] = fmaf(sums.total, carried, over_tail(weights[head], Sum{}));
    results[head] = results[head] * carried;
  }
#pragma unroll
  for (int i = 0; i < kMaxStepTokens; ++i) {
    const Floats<kDims> value = tail_values[i].floats();
#pragma unroll
    for (int head = 0; head < kHeads; ++head)
      add_weighted(results[head], __shfl_sync(kWholeWarp, weights[head], 4 * i), value);
  }
#pragma unroll
  for (int head = 0; head < kHeads; ++head)
    heads[head] = Pack<Element, kDims>::from(
        results[head] * (totals[head] == 0 ? 0 : kv.value_scale * reciprocal(totals[head])));
  store_heads(attention.out, row, col, heads);
}

int warps_per_row(const AttentionArgs& args, const AttentionParts& parts) {
  const bool shares = !is_general(args) && parts.count == 1 &&
                      args.query_heads / args.kv.kv_heads % kSharingHeads == 0 &&
                      (args.query_heads > kMostWarps || args.row_range.size() > 256);
  return args.query_heads / (shares ? kSharingHeads : 1);
}

template <class Element, class Stored>
void launch_finish(const Queue& queue, const FinishArgs& args) {
  const AttentionArgs& attention = args.attention;
  const int row_warps = warps_per_row(attention, args.parts);
  const int warps = attention.out.dtype == DType::FP8 ? row_warps : std::min(row_warps, 4);
  const LaunchShape shape{dim3(attention.row_range.size(), ceil_div(row_warps, warps)), warps * 32};
  if (is_general(attention)) {
    return with_size_for<4, 8>(attention.kv.head_dim / 32, [&](auto dims) {
      with_size_for<1, kMaxAttentionSplits>(args.parts.count, [&](auto parts) {
        launch(queue, finish_kernel<Element, Stored, decltype(dims)::value, decltype(parts)::value, 1, true>,
               shape, args);
      });
    });
  }
  with_size_for<2, 4>(attention.kv.head_dim / 32, [&](auto dims) {
    constexpr int kDims = decltype(dims)::value;
    if (row_warps < attention.query_heads)
      return launch(queue, finish_kernel<Element, Stored, kDims, 1, kSharingHeads>, shape, args);
    with_size_for<1, 4, 8, kMaxAttentionSplits>(args.parts.count, [&](auto parts) {
      launch(queue, finish_kernel<Element, Stored, kDims, decltype(parts)::value, 1>, shape, args);
    });
  });
}

}  // namespace

bool finishes_to_fp8(const AttentionArgs& args, const AttentionParts& parts) {
  // A block of that many warps lacks the registers for wider heads.
  return args.kv.head_dim <= 128 && warps_per_row(args, parts) <= kMostWarps;
}

void finish_attention(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  const FinishArgs finish{args, parts, score_scales(args)};
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    if (args.kv.dtype == DType::FP8) return launch_finish<Element, Float8>(queue, finish);
    launch_finish<Element, Element>(queue, finish);
  });
}

}  // namespace gorgon::cuda
