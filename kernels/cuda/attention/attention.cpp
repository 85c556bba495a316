#include "kernels/cuda/attention/attention.h"

#include "kernels/cuda/kernels.h"

namespace gorgon::cuda {
namespace {

AttentionParts choose_parts(const Queue& queue, const AttentionArgs& args) {
  const AttentionScratch& scratch = args.scratch;
  const int64_t queries = int64_t{args.row_range.size()} * args.query_heads;
  if (queries > scratch.parts) throw std::logic_error("attention has more rows than its scratch");
  AttentionParts parts{scratch.values, static_cast<SoftmaxSums*>(scratch.sums),
                       fixed_splits(args.query_heads)};
  // A third of the multiprocessors can nearly saturate the memory, and parts cost a trip through L2.
  // General blocks have less in flight.
  const int filled = is_general(args) ? general_span_blocks(args) : 3 * span_blocks(queue, args);
  if (filled < queue.multiprocessors && queries * parts.splits.count <= scratch.parts)
    parts.count = parts.splits.count;
  return parts;
}

void finish(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  if (args.out.dtype != DType::FP8 || finishes_to_fp8(args, parts))
    return finish_attention(queue, args, parts);
  AttentionArgs wide = args;
  wide.out = wide_output(args);
  finish_attention(queue, wide, parts);
  convert(queue, wide.out.slice(args.row_range), args.out.slice(args.row_range), nullptr);
}

}  // namespace

void attend(const Queue& queue, const AttentionArgs& args, bool deterministic, const Matrix& next_weight) {
  AttentionParts parts = choose_parts(queue, args);
  const bool general = is_general(args);
  if (parts.count == 1 && !general && suits_decode_spans(queue, args)) {
    decode_spans(queue, args, parts);
  } else {
    if (parts.count == 1 && !deterministic) parts.splits = {};
    general ? attend_to_general_spans(queue, args, parts) : attend_to_spans(queue, args, parts, next_weight);
  }
  finish(queue, args, parts);
}

void rotate_and_attend(const Queue& queue, const RotateArgs& rotation, AttentionArgs args, bool deterministic,
                       const Matrix& next_weight) {
  const AttentionParts parts = choose_parts(queue, args);
  if (is_general(args) || !spans_should_rotate(queue, args, parts, rotation)) {
    rotate_and_store(queue, rotation);
    return attend(queue, args, deterministic, next_weight);
  }
  attend_to_spans(queue, args, parts, next_weight, rotation);
  args.qkv = wide_output(args);
  finish(queue, args, parts);
}

}  // namespace gorgon::cuda
