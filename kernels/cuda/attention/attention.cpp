#include "kernels/cuda/attention/attention.h"

#include "kernels/cuda/kernels.h"

namespace gorgon::cuda {

void attend(const Queue& queue, const AttentionArgs& args, bool deterministic, const Matrix& next_weight) {
  const AttentionScratch& scratch = args.scratch;
  const int64_t queries = int64_t{args.row_range.size()} * args.query_heads;
  if (queries > scratch.parts) throw std::logic_error("attention has more rows than its scratch");
  AttentionParts parts{scratch.values, static_cast<SoftmaxSums*>(scratch.sums),
                       fixed_splits(args.query_heads)};
  // A third of the multiprocessors can nearly saturate the memory, and parts cost a trip through L2.
  // General blocks have less in flight.
  const bool general = is_general(args);
  const int filled = general ? general_span_blocks(args) : 3 * span_blocks(queue, args);
  if (filled < queue.multiprocessors && queries * parts.splits.count <= scratch.parts)
    parts.count = parts.splits.count;

  if (parts.count == 1 && !general && suits_decode_spans(queue, args)) {
    decode_spans(queue, args, parts);
  } else {
    if (parts.count == 1 && !deterministic) parts.splits = {};
    general ? attend_to_general_spans(queue, args, parts) : attend_to_spans(queue, args, parts, next_weight);
  }
  if (args.out.dtype != DType::FP8 || finishes_to_fp8(args, parts))
    return finish_attention(queue, args, parts);
  AttentionArgs wide = args;
  wide.out = {scratch.unquantized, args.qkv.dtype, args.out.rows, args.out.cols, args.out.cols};
  finish_attention(queue, wide, parts);
  convert(queue, wide.out.slice(args.row_range), args.out.slice(args.row_range), nullptr);
}

}  // namespace gorgon::cuda
