#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <vector>

#include "kernels/cpu/cpu_backend.h"

namespace gorgon {

inline constexpr DType kAllTypes[] = {DType::F32, DType::F16, DType::BF16, DType::FP8};

// Runs each test on the best instruction set of this machine, on AVX2 if that is another, and on none.
class CpuTest : public testing::TestWithParam<int64_t> {
 public:
  static auto instruction_sets() {
    std::vector<int64_t> masks{0, HWY_STATIC_TARGET};
    if ((hwy::SupportedTargets() & HWY_AVX3) != 0) masks.push_back(HWY_AVX2);
    return testing::ValuesIn(masks);
  }

 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  Matrix random(int rows, int cols, DType dtype, float deviation = 1) {
    const Matrix made = arena.matrix(rows, cols, dtype);
    fill_random(*backend, made, deviation, ++seed);
    return made;
  }

  std::vector<float> values(const Matrix& matrix) { return read_matrix(*backend, matrix); }

  // Allows for rounding to the matrix's type, and for FP32 sums.
  void expect_close(const Matrix& matrix, const std::vector<double>& expected) {
    const double rounding = matrix.dtype == DType::F32    ? 0
                            : matrix.dtype == DType::F16  ? 0x1p-11
                            : matrix.dtype == DType::BF16 ? 0x1p-8
                                                          : 0x1p-4;
    const auto actual = values(matrix);
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      const double subnormal = matrix.dtype == DType::FP8 ? matrix.scales[i / matrix.cols] * 0x1p-10 : 0;
      ASSERT_NEAR(actual[i], expected[i], (rounding + 1e-5) * std::abs(expected[i]) + subnormal + 2e-5)
          << name_of(matrix.dtype) << " element " << i;
    }
  }

  std::unique_ptr<Backend> backend = make_cpu_backend(3);
  Arena arena{*backend};
  uint64_t seed = 0;
};

}  // namespace gorgon
