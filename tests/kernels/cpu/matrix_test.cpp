#include <algorithm>
#include <numeric>

#include "core/narrow_floats.h"
#include "tests/kernels/cpu/fixture.h"

namespace gorgon {
namespace {

class MatrixTest : public CpuTest {
 protected:
  std::vector<double> product(const Matrix& in, const Matrix& weight) {
    const auto inputs = values(in);
    const auto weights = values(weight);
    std::vector<double> sums;
    for (auto row = inputs.begin(); row != inputs.end(); row += in.cols) {
      for (auto other = weights.begin(); other != weights.end(); other += in.cols) {
        sums.push_back(
            std::inner_product(row, row + in.cols, other, 0.0, std::plus(), std::multiplies<double>()));
      }
    }
    return sums;
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, MatrixTest, CpuTest::instruction_sets());

TEST_P(MatrixTest, LinearMatchesDoublePrecision) {
  for (const DType dtype : kAllTypes) {
    for (const auto& [rows, width, outputs] : {std::tuple(1, 64, 50), {2, 5, 1}, {7, 37, 97}, {67, 16, 5}}) {
      const Matrix in = random(rows, width, dtype);
      const Matrix weight = random(outputs, width, dtype, 0.2F);
      for (const DType out_type : {DType::F32, DType::BF16}) {
        const Matrix out = arena.matrix(rows, outputs, out_type);
        backend->linear(in, weight, out);
        expect_close(out, product(in, weight));
      }
    }
  }
}

TEST_P(MatrixTest, GatedLinearMatchesDoublePrecision) {
  constexpr int kRows = 5;
  constexpr int kChannels = 40;
  for (const DType dtype : kAllTypes) {
    const Matrix in = random(kRows, 48, dtype);
    const Matrix weight = random(2 * kChannels, 48, dtype, 0.2F);
    const Matrix out = arena.matrix(kRows, kChannels, dtype);
    backend->gated_linear(in, weight, arena.matrix(kRows, weight.rows, DType::F32), out);
    const auto sums = product(in, weight);
    std::vector<double> expected;
    for (int i = 0; i < kRows * kChannels; ++i) {
      const double gate = sums[gate_row(i)];
      expected.push_back(gate / (1 + std::exp(-gate)) * sums[up_row(i)]);
    }
    expect_close(out, expected);
  }
}

TEST_P(MatrixTest, HugeGatesStayFinite) {
  const Matrix out = arena.matrix(1, 64, DType::F32);
  backend->gated_linear(random(1, 16, DType::F32), random(128, 16, DType::F32, 1e4F), {}, out);
  EXPECT_TRUE(std::ranges::all_of(values(out), [](float value) { return std::isfinite(value); }));
}

TEST_P(MatrixTest, ARowsBitsIgnoreRowCountPlaceAndThreads) {
  constexpr int kRows = 70;
  const auto one_thread = make_cpu_backend(1);
  for (const DType dtype : kAllTypes) {
    const Matrix in = random(kRows, 100, dtype == DType::FP8 ? dtype : DType::F32);
    const Matrix weight = random(64, 100, dtype);
    const Matrix whole = arena.matrix(kRows, 64, DType::F32);
    const Matrix whole_gated = arena.matrix(kRows, 32, DType::F32);
    backend->linear(in, weight, whole);
    backend->gated_linear(in, weight, {}, whole_gated);
    for (const Range part : {Range{0, 1}, {5, 7}, {9, 12}, {61, 66}, {69, 70}}) {
      const Matrix out = arena.matrix(part.size(), 64, DType::F32);
      const Matrix gated = arena.matrix(part.size(), 32, DType::F32);
      one_thread->linear(in.slice(part), weight, out);
      one_thread->gated_linear(in.slice(part), weight, {}, gated);
      EXPECT_EQ(values(out), values(whole.slice(part)));
      EXPECT_EQ(values(gated), values(whole_gated.slice(part)));
    }
  }
}

TEST_P(MatrixTest, ConvertGathersBetweenAllTypes) {
  const std::vector<int32_t> sources{3, 0, 3};
  for (const DType from : kAllTypes) {
    const Matrix in = random(4, 21, from);
    std::vector<double> expected;
    for (const int row : sources)
      std::ranges::copy(values(in.slice({row, row + 1})), back_inserter(expected));
    for (const DType to : kAllTypes) {
      const Matrix out = arena.matrix(3, 21, to);
      backend->convert(in, out, sources.data());
      expect_close(out, expected);
    }
  }
}

TEST_P(MatrixTest, ConvertWidensEveryFp8Code) {
  const Matrix codes = arena.matrix(1, 256, DType::FP8);
  std::iota(codes.row<uint8_t>(0), codes.row<uint8_t>(0) + 256, 0);
  codes.scales[0] = 1;
  const Matrix out = arena.matrix(1, 256, DType::F32);
  backend->convert(codes, out, nullptr);
  for (int code = 0; code < 256; ++code) {
    const float value = out.row<float>(0)[code];
    EXPECT_TRUE(code % 128 == 127 ? std::isnan(value) : value == fp8_to_float(code)) << code;
  }
}

TEST_P(MatrixTest, Fp8ScalesFollowEachRow) {
  const Matrix out = arena.matrix(2, 2, DType::FP8);
  write_matrix(*backend, {0, 0, 3, -896}, out);
  EXPECT_EQ(out.scales[0], 1);
  EXPECT_EQ(out.scales[1], 2);
}

TEST_P(MatrixTest, EmbedGivesZerosForOtherRanksTokens) {
  const Matrix table = random(4, 9, DType::BF16);
  const RowInfo rows[] = {{.token = 9, .span{}}, {.token = 13, .span{}}, {.token = 14, .span{}}};
  const Matrix out = random(3, 9, DType::F32);
  backend->embed(table, 10, rows, out);
  EXPECT_EQ(values(out.slice({0, 1})), std::vector<float>(9));
  EXPECT_EQ(values(out.slice({1, 2})), values(table.slice({3, 4})));
  EXPECT_EQ(values(out.slice({2, 3})), std::vector<float>(9));
}

TEST_P(MatrixTest, AddNormMatchesDoublePrecision) {
  constexpr int kWidth = 43;
  const std::vector<int32_t> reversed{2, 1, 0};
  const auto weight = values(random(1, kWidth, DType::F32));
  for (const DType dtype : kAllTypes) {
    for (const auto& [starts, gathers] : {std::pair(false, false), {true, false}, {false, true}}) {
      const NormArgs args{random(3, kWidth, DType::F32),
                          random(3, kWidth, dtype),
                          weight.data(),
                          0.01F,
                          arena.matrix(3, kWidth, dtype),
                          starts,
                          gathers ? reversed.data() : nullptr};
      const auto before = values(args.residual);
      auto sums = values(args.delta);
      if (!starts) std::ranges::transform(sums, before, sums.begin(), std::plus());
      backend->add_norm(args);

      std::vector<double> expected;
      for (int row = 0; row < 3; ++row) {
        const auto sum = sums.begin() + int64_t{gathers ? reversed[row] : row} * kWidth;
        const double root =
            std::sqrt(std::inner_product(sum, sum + kWidth, sum, 0.0) / kWidth + args.epsilon);
        for (int i = 0; i < kWidth; ++i) expected.push_back(sum[i] / root * weight[i]);
      }
      expect_close(args.out, expected);
      EXPECT_EQ(values(args.residual), gathers ? before : sums);
    }
  }
}

TEST_P(MatrixTest, AddNormRoundsANarrowResidualButNotWhatItNorms) {
  constexpr int kWidth = 43;
  const auto weight = values(random(1, kWidth, DType::F32));
  const NormArgs narrow{random(3, kWidth, DType::BF16), random(3, kWidth, DType::BF16), weight.data(), 0.01F,
                        arena.matrix(3, kWidth, DType::F32)};
  NormArgs wide = narrow;
  wide.residual = arena.matrix(3, kWidth, DType::F32);
  wide.out = arena.matrix(3, kWidth, DType::F32);
  backend->convert(narrow.residual, wide.residual, nullptr);
  backend->add_norm(narrow);
  backend->add_norm(wide);

  const Matrix rounded = arena.matrix(3, kWidth, DType::BF16);
  backend->convert(wide.residual, rounded, nullptr);
  EXPECT_EQ(values(narrow.residual), values(rounded));
  EXPECT_NE(values(narrow.residual), values(wide.residual));
  EXPECT_EQ(values(narrow.out), values(wide.out));
}

}  // namespace
}  // namespace gorgon
