#include <fmt/format.h>

#include "kernels/cuda/products/products.h"
#include "kernels/shared/ops.h"
#include "tests/kernels/cuda/fixture.h"

namespace gorgon {
namespace {

// Every group has a scale and a zero point of its own, and some scales are negative.
Weight random_int4(Side& side, int rows, int groups, DType inputs) {
  const Int4Matrix made = side.arena.int4_matrix(rows, groups);
  side.backend.run({FillRandomInt4{made, 1, 7}});
  std::vector<GroupScale> scales;
  for (int64_t i = 0; i < made.index(rows, 0); ++i)
    scales.push_back(GroupScale::of((static_cast<float>(i % 11) - 3.3F) / 500, i % 16));
  side.backend.upload(made.scales, scales.data(), scales.size() * sizeof(GroupScale));
  return {made, {}, inputs == DType::FP8};
}

struct Int4Size {
  int rows;
  int groups;
};

class Int4Product : public CudaTest {};

TEST_F(Int4Product, MatchesTheCpu) {
  for (const DType dtype : product_types()) {
    const DType narrow = dtype == DType::F16 ? dtype : DType::BF16;
    for (const Int4Size shape : {Int4Size{48, 1}, Int4Size{1000, 5}, Int4Size{256, 67}}) {
      for (const int rows : {1, 13, 32, 50, 131}) {
        SCOPED_TRACE(fmt::format("{} {}x{} groups, {} rows", name_of(dtype), shape.rows, shape.groups, rows));
        const DType out_type = rows == 13 ? narrow : DType::F32;
        const auto product = [=](Side& side) {
          const Weight weight =
              random_int4(side, 8 + shape.rows, shape.groups, dtype).slice({8, 8 + shape.rows});
          const Matrix in = side.random(rows, weight.int4.cols(), dtype);
          const Matrix out = side.poisoned(rows, weight.rows(), out_type);
          side.recorded([&] { side.backend.linear(in, weight, out); });
          return side.values(out);
        };
        // The tensor cores sum FP8 products with 14 bits or so.
        const double tolerance = tolerance_of(out_type) + (dtype == DType::FP8 ? 2e-3 : 0);
        expect_both_like_cpu(product, tolerance, shape.rows);
      }
    }
  }
}

TEST_F(Int4Product, Fp8GatedMatchesTheCpu) {
  if (!hopper()) GTEST_SKIP() << "FP8 needs Hopper";
  for (const int rows : {3, 64, 300}) {
    const auto product = [=](Side& side) {
      const Weight weight = random_int4(side, 1024, 9, DType::FP8);
      const Matrix in = side.random(rows, weight.int4.cols(), DType::FP8);
      const Matrix scratch = side.poisoned(rows, 1024, DType::BF16);
      const Matrix out = side.poisoned(rows, 512, DType::FP8);
      side.recorded([&] { side.backend.gated_linear(in, weight, scratch, out); });
      return side.values(out);
    };
    expect_like_cpu(product, 4 * tolerance_of(DType::FP8), 512);
  }
}

TEST_F(Int4Product, ArrangedAndGatedMatchesTheCpu) {
  const auto product = [](Side& side) {
    const Weight weight = random_int4(side, 96, 9, DType::BF16);
    const Matrix in = side.random(21, 1100, DType::BF16);
    std::vector<int32_t> sources(weight.int4.cols(), InputMap::kZero);
    for (int col = 0; col < in.cols; ++col) sources[col] = col * 7 % in.cols;
    const InputMap map{side.arena.copy_of(sources), side.random_vector(weight.int4.cols())};
    const Matrix arranged = side.poisoned(in.rows, weight.int4.cols(), in.dtype);
    const Matrix scratch = side.poisoned(in.rows, 96, in.dtype);
    const Matrix out = side.poisoned(in.rows, 48, in.dtype);
    side.recorded([&] {
      side.backend.run({ArrangeColumns{in, map, arranged}});
      side.backend.gated_linear(arranged, weight, scratch, out);
    });
    return side.values(out);
  };
  expect_both_like_cpu(product, 4 * tolerance_of(DType::BF16), 48);
}

TEST_F(Int4Product, RowsIgnoreTheRowCount) {
  for (const DType dtype : product_types()) {
    Side side(gpu());
    const Weight weight = random_int4(side, 80, 19, dtype);
    const Matrix in = side.random(150, weight.int4.cols(), dtype);
    const Matrix all = side.poisoned(in.rows, weight.rows(), DType::F32);
    side.backend.linear(in, weight, all);
    for (const Range rows : {Range{77, 78}, Range{3, 17}, Range{100, 131}, Range{5, 69}}) {
      const Matrix some = side.poisoned(rows.size(), weight.rows(), DType::F32);
      side.recorded([&] { side.backend.linear(in.slice(rows), weight, some); });
      ASSERT_TRUE(side.values(some) == side.values(all.slice(rows))) << name_of(dtype) << " " << rows.begin;
    }
  }
}

void expect_same_bits_from_every_tiling(Backend& backend, cuda::Int4Product product, DType out_type) {
  constexpr int kFewMultiprocessors = 6;  // So that blocks get several tiles.
  const Matrix in = product.in;
  const cuda::WeightShape shape = cuda::shape_of(product.weight);
  Values all_rows;
  for (const int rows : {in.rows, 100, 37, 32, 9, 1}) {
    for (const auto& tiling : possible_int4_tilings(rows, shape, product.split, kFewMultiprocessors)) {
      Side side(backend);
      product.in = in.first(rows);
      product.out = side.poisoned(rows, product.gated ? shape.rows / 2 : shape.rows, out_type);
      int4_fp8_product(cuda_queue_of(backend), product, tiling);
      const Values values = side.values(product.out);
      if (all_rows.empty()) all_rows = values;
      ASSERT_TRUE(std::equal(values.begin(), values.end(), all_rows.begin()))
          << fmt::format("{} rows, clusters of {}, tiles of {} x {}", rows, tiling.cluster(),
                         tiling.tile_rows, tiling.input_rows);
    }
  }
}

TEST_F(Int4Product, EveryTilingGivesTheSameBits) {
  if (!hopper()) GTEST_SKIP() << "FP8 needs Hopper";
  Side side(gpu());
  const Int4Matrix weight = random_int4(side, 1104, 27, DType::FP8).int4;
  const Matrix in = side.random(300, weight.cols(), DType::FP8);
  for (const int parts : {1, 2, 4}) {
    for (const auto& [type, gated] :
         {std::pair{DType::F32, false}, {DType::BF16, false}, {DType::BF16, true}}) {
      SCOPED_TRACE(fmt::format("{} parts, to {}, gated {}", parts, name_of(type), gated));
      const cuda::KSplit split{parts, weight.stride() / cuda::kStepGroups, 1};
      expect_same_bits_from_every_tiling(
          gpu(), {in, weight.slice({gated ? 0 : 8, weight.rows}), {}, gated, split}, type);
    }
  }
}

void expect_workable(const cuda::Int4Tiling& tiling, int rows, cuda::WeightShape weight, cuda::KSplit split) {
  EXPECT_GE(tiling.input_tiles * tiling.input_rows, rows);
  EXPECT_GE(tiling.weight_tiles * tiling.tile_rows, weight.rows);
  EXPECT_LE(tiling.shared_bytes(), 220 << 10);
  EXPECT_GE(tiling.weight_stages, 2);
  EXPECT_GT(split.steps_of(split.parts - 1).size(), 0);
  EXPECT_TRUE(tiling.split == split.parts || (tiling.split == 1 && tiling.input_rows >= cuda::kTileInputs));
  EXPECT_TRUE(tiling.blocks > 0 && tiling.blocks % tiling.cluster() == 0);
  EXPECT_TRUE(tiling.split == 1 ? tiling.blocks <= tiling.tiles()
                                : tiling.blocks == tiling.tiles() * tiling.split);
}

TEST(Int4Tiling, CoversTheProductAndFitsSharedMemory) {
  for (const Int4Size size : {Int4Size{8, 1}, {960, 5}, {1280, 64}, {10240, 64}, {57344, 64}, {8192, 224}}) {
    const cuda::WeightShape weight = cuda::shape_of(Int4Matrix{.rows = size.rows, .groups = size.groups});
    const cuda::KSplit split = cuda::choose_int4_split(weight, 132);
    for (const int rows : {1, 9, 32, 33, 65, 129, 2048}) {
      SCOPED_TRACE(fmt::format("{}x{} groups, {} rows", size.rows, size.groups, rows));
      for (const int multiprocessors : {1, 7, 132}) {
        const auto tilings = cuda::possible_int4_tilings(rows, weight, split, multiprocessors);
        ASSERT_FALSE(tilings.empty());
        for (const cuda::Int4Tiling& tiling : tilings) expect_workable(tiling, rows, weight, split);
      }
    }
  }
}

}  // namespace
}  // namespace gorgon
