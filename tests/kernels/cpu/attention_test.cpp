#include <algorithm>
#include <complex>
#include <numeric>

#include "core/narrow_floats.h"
#include "tests/kernels/cpu/fixture.h"

namespace gorgon {
namespace {

constexpr int kQueryHeads = 10;
constexpr int kKvHeads = 2;
constexpr int kHeadDim = 44;
constexpr int kHalf = kHeadDim / 2;
constexpr int kWidth = (kQueryHeads + 2 * kKvHeads) * kHeadDim;
constexpr int kLength = 40;
constexpr PageId kPages[] = {PageId{2}, PageId{0}, PageId{3}};

using Head = std::vector<double>;

std::complex<double> turn(int pair, int position) { return std::polar(1.0, position * std::pow(0.7, pair)); }

Head rotated(Head head, int position) {
  for (int i = 0; i < kHalf; ++i) {
    const auto pair = std::complex(head[i], head[i + kHalf]) * turn(i, position);
    head[i] = pair.real();
    head[i + kHalf] = pair.imag();
  }
  return head;
}

Head head_of(const std::vector<float>& qkv, int row, int head) {
  const auto first = qkv.begin() + row * kWidth + head * kHeadDim;
  return {first, first + kHeadDim};
}

// One sequence, prefilled in one step.
class AttentionTest : public CpuTest {
 protected:
  AttentionTest() {
    for (int position = 0; position < kLength; ++position) {
      rows.push_back({.position = position, .cell = cell_of(kPages, position), .span = {0, position + 1}});
      for (int i = 0; i < kHalf; ++i) {
        const std::complex<float> angle(turn(i, position));
        rotations.push_back({angle.real(), angle.imag()});
      }
    }
  }

  RotateArgs prepare(DType kv_type) {
    const bool scaled = kv_type == DType::FP8;
    kv = {nullptr, kv_type, kKvHeads, kHeadDim, scaled ? 0.02F : 1.0F, scaled ? 0.03F : 1.0F};
    kv.data = arena.array<float>(4 * kv.page_elements());
    qkv = random(kLength, kWidth, DType::F32);
    return {
        .qkv = qkv, .query_heads = kQueryHeads, .rows = rows.data(), .rotations = rotations.data(), .kv = kv};
  }

  Matrix attend(Range range, DType dtype = DType::F32) {
    const Matrix out = random(kLength, kQueryHeads * kHeadDim, dtype);
    const SegmentInfo segment{kPages, 0, kLength, 0};
    backend->attend(
        {qkv, out, kQueryHeads, rows.data(), &segment, range, {0, 1}, kLength, rotations.data(), kv, {}});
    return out.slice(range);
  }

  Head cached(int position, int kv_head, bool value) const {
    const int64_t offset =
        kv.key_offset(cell_of(kPages, position), kv_head) + (value ? kv.value_distance() : 0);
    Head head(kHeadDim);
    for (int i = 0; i < kHeadDim; ++i) {
      head[i] = load_float(kv.data, kv.dtype, offset + i) * (value ? kv.value_scale : kv.key_scale);
    }
    return head;
  }

  std::vector<double> naive_attention(int position, int sinks, int window_start) {
    std::vector<double> all_heads;
    const auto queries = values(qkv);
    for (int head = 0; head < kQueryHeads; ++head) {
      const int kv_head = head / (kQueryHeads / kKvHeads);
      Head sum(kHeadDim);
      double total = 0;
      for (int seen = 0; seen <= position; ++seen) {
        if (seen >= sinks && seen < window_start) continue;
        const Head query = head_of(queries, position, head);
        const Head key = rotated(cached(seen, kv_head, false), seen < sinks ? window_start - sinks : 0);
        const Head value = cached(seen, kv_head, true);
        const double weight =
            std::exp(std::inner_product(query.begin(), query.end(), key.begin(), 0.0) / std::sqrt(kHeadDim));
        total += weight;
        for (int i = 0; i < kHeadDim; ++i) sum[i] += weight * value[i];
      }
      for (const double value : sum) all_heads.push_back(value / total);
    }
    return all_heads;
  }

  std::vector<RowInfo> rows;
  std::vector<Rotation> rotations;
  KvLayer kv;
  Matrix qkv;
};

INSTANTIATE_TEST_SUITE_P(Cpu, AttentionTest, CpuTest::instruction_sets());

TEST_P(AttentionTest, RotationAddsBiasNormalizesAndStores) {
  constexpr int kPosition = 21;
  RotateArgs args = prepare(DType::F32);
  args.bias = random(1, kWidth, DType::F32).row<float>(0);
  args.query_norm = random(1, kHeadDim, DType::F32).row<float>(0);
  args.key_norm = random(1, kHeadDim, DType::F32).row<float>(0);
  args.norm_epsilon = 0.1F;
  const auto before = values(qkv);
  backend->rotate_and_store(args);
  const auto after = values(qkv);

  for (int head = 0; head < kQueryHeads + 2 * kKvHeads; ++head) {
    const int stored = head - kQueryHeads;
    Head expected = head_of(before, kPosition, head);
    for (int i = 0; i < kHeadDim; ++i) expected[i] += args.bias[head * kHeadDim + i];
    if (stored < kKvHeads) {
      const double squares = std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
      const float* norm = stored < 0 ? args.query_norm : args.key_norm;
      for (int i = 0; i < kHeadDim; ++i) expected[i] *= norm[i] / std::sqrt(squares / kHeadDim + 0.1);
      expected = rotated(expected, kPosition);
    }
    const Head actual = stored < 0 ? head_of(after, kPosition, head)
                                   : cached(kPosition, stored % kKvHeads, stored >= kKvHeads);
    for (int i = 0; i < kHeadDim; ++i) ASSERT_NEAR(actual[i], expected[i], 1e-5) << head;
  }
}

TEST_P(AttentionTest, Fp8CellsHoldValuesOverTheirScale) {
  const RotateArgs args = prepare(DType::FP8);
  const auto before = values(qkv);
  backend->rotate_and_store(args);
  for (const bool value : {false, true}) {
    const Head expected = head_of(before, 0, kQueryHeads + (value ? kKvHeads : 0));
    const Head actual = cached(0, 0, value);
    for (int i = 0; i < kHeadDim; ++i) ASSERT_NEAR(actual[i], expected[i], std::abs(expected[i]) / 16 + 1e-4);
  }
}

TEST_P(AttentionTest, MatchesDoublePrecision) {
  rows[30].sink_count = 3;
  rows[30].span.begin = 18;
  for (const DType dtype : kAllTypes) {
    backend->rotate_and_store(prepare(dtype));
    expect_close(attend({0, 1}, dtype), naive_attention(0, 0, 0));
    expect_close(attend({37, 38}, dtype), naive_attention(37, 0, 0));
    expect_close(attend({30, 31}), naive_attention(30, 3, 18));
  }
}

TEST_P(AttentionTest, BitsIgnoreTheSplitBetweenSpanAndTail) {
  backend->rotate_and_store(prepare(DType::BF16));
  const auto expected = values(attend({0, kLength}).slice({35, 36}));
  RowInfo& row = rows[35];
  for (row.tail_count = 0; row.tail_count <= kMaxStepTokens; ++row.tail_count) {
    row.span.end = 36 - row.tail_count;
    for (int i = 0; i < row.tail_count; ++i) row.tail[i] = cell_of(kPages, row.span.end + i);
    EXPECT_EQ(values(attend({35, 36})), expected);
  }
}

TEST_P(AttentionTest, PaddingStoresNothingAndGetsZeros) {
  rows[7].cell = kNoCell;
  backend->rotate_and_store(prepare(DType::F32));
  EXPECT_EQ(cached(7, 0, false), Head(kHeadDim));
  EXPECT_EQ(values(attend({7, 8})), std::vector<float>(size_t{kQueryHeads} * kHeadDim));
}

}  // namespace
}  // namespace gorgon
