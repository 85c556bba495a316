#include "kernels/cuda/attention/head_finisher.cuh"
#include "kernels/cuda/discard.cuh"

// Merges a row's splits, and finishes it. A warp takes one head, or in large steps four that share their
// keys.
namespace gorgon::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kSharingHeads = 4;

struct FinishArgs {
  AttentionArgs attention;
  AttentionParts parts;
  ScoreScales scales;
  int group;  // Query heads for each KV head.
};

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
  return heads * parts == 1 ? 64 : heads * parts == 4 ? 80 : 128;
}

template <class Element, class Stored, int kDims, int kParts, int kHeads, bool kGeneral = false>
__global__ void __maxnreg__(finish_registers(kDims, kParts, kHeads))
    finish_kernel(const __grid_constant__ FinishArgs args) {
  constexpr int kHeadDim = 32 * kDims;
  release_next_kernel();
  const AttentionArgs& attention = args.attention;
  const int first_head = static_cast<int>((blockIdx.y * blockDim.x + threadIdx.x) / 32) * kHeads;
  if (first_head >= attention.query_heads) return;
  const int row = attention.row_range.begin + static_cast<int>(blockIdx.x);
  const HeadFinisher<Element, Stored, kDims, kHeads, kGeneral> finisher(attention, row, first_head,
                                                                        first_head / args.group);
  const uint32_t written =
      written_parts(attention.rows[row].span, {args.parts.count, args.parts.splits.run_bits});
  const int64_t first_part = args.parts.index(attention, row, first_head, 0);
  const int my_part = kParts == 1 ? 0 : lane();
  const SoftmaxSums* my_sums = settled(args.parts.sums + first_part + my_part);
  const float* part_values = settled(args.parts.values + first_part * kHeadDim + lane() * kDims);
  finisher.prefetch_tail();
  await_earlier_kernels();

  // All loads first, so that they make one trip. With several heads, there are just kParts parts.
  const auto tail = finisher.load_tail();
  SoftmaxSums part_sums[kHeads];
  Floats<kDims> parts[kHeads][kParts];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    part_sums[head] = (written >> my_part & 1) != 0 ? my_sums[head * kParts] : SoftmaxSums{kMasked, 0};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      parts[head][part] = (written >> part & 1) != 0
                              ? load_floats<kDims>(part_values + (head * kParts + part) * kHeadDim)
                              : Floats<kDims>{};
    }
  }
  Pack<Element, kDims> heads[kHeads];
  const auto span_of = [&](int head, Floats<kDims>& values) {
    return merge_parts(part_sums[head], written, parts[head], values);
  };
  finisher.finish(tail, args.scales, span_of, heads);
  store_heads(attention.out, row, first_head * kHeadDim + lane() * kDims, heads);
  if (kParts == 1) discard_lines(part_values - lane() * kDims, kHeads * kHeadDim * sizeof(float), lane(), 32);
}

int warps_per_row(const AttentionArgs& args, const AttentionParts& parts) {
  const int rows = args.row_range.size();
  // Heads share a warp to save loads, or so that a row fits one block and needs no kernel to quantize it.
  const bool pays = parts.count == 1 ? args.query_heads > kMostWarps || rows > 256
                                     : parts.count == 4 && args.kv.head_dim == 128 && rows >= 32;
  const bool shares = pays && !is_general(args) && args.query_heads / args.kv.kv_heads % kSharingHeads == 0;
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
    if (row_warps < attention.query_heads) {
      return launch(queue,
                    args.parts.count == 1 ? finish_kernel<Element, Stored, kDims, 1, kSharingHeads>
                                          : finish_kernel<Element, Stored, 4, 4, kSharingHeads>,
                    shape, args);
    }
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
  const FinishArgs finish{args, parts, score_scales(args), args.query_heads / args.kv.kv_heads};
  with_16_bit_type(args.qkv.dtype, [&]<class Element>(Element) {
    if (args.kv.dtype == DType::FP8) return launch_finish<Element, Float8>(queue, finish);
    launch_finish<Element, Element>(queue, finish);
  });
}

}  // namespace gorgon::cuda
