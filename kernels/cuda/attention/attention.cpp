#include "kernels/cuda/attention/attention.h"

#include <utility>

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

// For kernels that cannot write FP8, since a row's scale depends on all its heads.
template <class Attend>
void with_16_bit_output(const Queue& queue, AttentionArgs args, Attend attend) {
  if (args.out.dtype != DType::FP8) return attend(args);
  const Matrix quantized = std::exchange(args.out, wide_output(args));
  attend(args);
  quantize_scratch(queue, args.out.slice(args.row_range), quantized.slice(args.row_range));
}

void finish(const Queue& queue, const AttentionArgs& args, const AttentionParts& parts) {
  if (finishes_to_fp8(args, parts)) return finish_attention(queue, args, parts);
  with_16_bit_output(queue, args, [&](const AttentionArgs& wide) { finish_attention(queue, wide, parts); });
}

void attend_in_parts(const Queue& queue, const AttentionArgs& args, AttentionParts parts, bool deterministic,
                     const Matrix& next_weight) {
  const bool general = is_general(args);
  const bool may_finish = parts.count == 1 && !general && most_queries(args) <= kMostFinishedQueries;
  if (may_finish && is_fp8_batch(queue, args))
    return with_16_bit_output(
        queue, args, [&](const AttentionArgs& wide) { attend_to_fp8_batch(queue, wide, parts.splits); });
  if (parts.count == 1 && !deterministic) parts.splits = {};
  if (may_finish && is_16_bit_batch(queue, args))
    return with_16_bit_output(
        queue, args, [&](const AttentionArgs& wide) { attend_to_16_bit_batch(queue, wide, parts.splits); });
  general ? attend_to_general_spans(queue, args, parts) : attend_to_spans(queue, args, parts, next_weight);
  finish(queue, args, parts);
}

}  // namespace

void attend(const Queue& queue, const AttentionArgs& args, bool deterministic, const Matrix& next_weight) {
  attend_in_parts(queue, args, choose_parts(queue, args), deterministic, next_weight);
}

void rotate_and_attend(const Queue& queue, const RotateArgs& rotation, AttentionArgs args, bool deterministic,
                       const Matrix& next_weight) {
  const AttentionParts parts = choose_parts(queue, args);
  if (is_general(args) || !spans_should_rotate(queue, args, parts, rotation)) {
    rotate_and_store(queue, rotation);
    return attend_in_parts(queue, args, parts, deterministic, next_weight);
  }
  attend_to_spans(queue, args, parts, next_weight, rotation);
  args.qkv = wide_output(args);
  finish(queue, args, parts);
}

}  // namespace gorgon::cuda
