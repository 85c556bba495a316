#include <fmt/format.h>

#include "kernels/cuda/products/products.h"
#include "tests/kernels/cuda/fixture.h"

namespace gorgon {
namespace {

struct Size {
  int rows;
  int cols;
};

// SmolLM2's, ragged ones, and ones that split K or give blocks several tiles.
const std::vector<Size> kSmallWeights{{960, 576}, {576, 1536}, {1000, 208},
                                      {48, 64},   {256, 8192}, {20480, 320}};
// Llama 8B and 70B, and one share of eight of the latter.
const std::vector<Size> kLargeWeights{{6144, 4096},   {4096, 4096},   {28672, 4096}, {4096, 14336},
                                      {128256, 4096}, {10240, 8192},  {8192, 8192},  {57344, 8192},
                                      {8192, 28672},  {128256, 8192}, {1280, 8192},  {8192, 1024},
                                      {7168, 8192},   {8192, 3584},   {16032, 8192}};

// The tensor cores sum FP8 products with 14 bits or so. That shows most over 70B's 28,672 channels.
constexpr double kFp8SumError = 4e-3;

// Enough for cuBLASLt, which plans for a rounder count.
constexpr int kCublasRows = 531;

Computation product(Size shape, int rows, DType dtype, DType out_type) {
  return [=](Side& side) {
    const Matrix weight = side.random(shape.rows, shape.cols, dtype, 0.05F);
    const Matrix in = side.random(rows, shape.cols, dtype);
    const Matrix out = side.poisoned(rows, shape.rows, out_type);
    side.recorded([&] { side.backend.linear(in, weight, out); });
    return side.values(out);
  };
}

Computation gated_product(Size shape, int rows, DType dtype) {
  return [=](Side& side) {
    const Matrix weight = side.random(shape.rows, shape.cols, dtype, 0.05F);
    const Matrix in = side.random(rows, shape.cols, dtype);
    const Matrix scratch = side.poisoned(rows, shape.rows, dtype == DType::FP8 ? DType::BF16 : dtype);
    const Matrix out = side.poisoned(rows, shape.rows / 2, dtype);
    side.recorded([&] { side.backend.gated_linear(in, weight, scratch, out); });
    return side.values(out);
  };
}

class Product : public CudaTest {};

TEST_F(Product, MatchesTheCpu) {
  for (const DType dtype : product_types()) {
    for (const Size shape : kSmallWeights) {
      for (const int rows : {1, 13, 32, 64, 97, 131, kCublasRows}) {
        SCOPED_TRACE(fmt::format("{} {}x{}, {} rows", name_of(dtype), shape.rows, shape.cols, rows));
        const DType out = dtype != DType::FP8 && rows != 13 ? DType::F32
                          : dtype == DType::F16             ? dtype
                                                            : DType::BF16;
        expect_both_like_cpu(product(shape, rows, dtype, out), tolerance_of(out), shape.rows);
      }
    }
  }
}

TEST_F(Product, Fp8GivesFp32Logits) {
  if (!hopper()) GTEST_SKIP() << "FP8 needs Hopper";
  for (const int rows : {4, 200, kCublasRows})
    expect_both_like_cpu(product({2048, 1024}, rows, DType::FP8, DType::F32), 1e-3, 2048);
}

TEST_F(Product, GatedMatchesTheCpu) {
  for (const DType dtype : product_types()) {
    for (const Size shape : {Size{3072, 576}, Size{512, 8192}}) {
      for (const int rows : {3, 64, 100, kCublasRows}) {
        SCOPED_TRACE(fmt::format("{} {}x{}, {} rows", name_of(dtype), shape.rows, shape.cols, rows));
        // cuBLASLt rounds before the gate. That shifts a row's FP8 scale, and so how all of its values round.
        const int slack = dtype == DType::FP8 && rows == kCublasRows ? 4 : 2;
        expect_both_like_cpu(gated_product(shape, rows, dtype), slack * tolerance_of(dtype), shape.rows / 2);
      }
    }
  }
}

TEST_F(Product, ARehearsalWritesOnlyTheRowsAtHand) {
  for (const DType dtype : product_types()) {
    for (const int rows : {3, kCublasRows}) {
      const auto rehearsed = [=](Side& side) {
        const Matrix weight = side.random(1024, 512, dtype, 0.05F);
        const Matrix in = side.random(rows, 512, dtype);
        const Matrix out = side.random(2 * kCublasRows, 1024, DType::F32);
        side.backend.rehearse(out.rows, [&] { side.backend.linear(in, weight, out.first(rows)); });
        return side.values(out);
      };
      expect_like_cpu(rehearsed, 1e-3, 1024);
    }
  }
}

TEST_F(Product, PrefetchingKvChangesNoResult) {
  for (const int rows : {100, 300}) {
    const auto hinted = [=](Side& side) {
      const KvLayer kv{side.random(4, 2 * 3 * kPageTokens * 64, DType::BF16).data, DType::BF16, 3, 64};
      const PageId* pages = side.arena.copy_of(std::vector{PageId{3}, PageId{0}, PageId{2}});
      // A sequence, one without a full page, and padding.
      const SegmentInfo* segments =
          side.arena.copy_of(std::vector<SegmentInfo>{{pages, 0, 1, 40}, {pages, 1, 1, 5}, {}});
      const Matrix weight = side.random(4096, 2048, DType::BF16, 0.05F);
      const Matrix in = side.random(rows, 2048, DType::BF16);
      const Matrix out = side.poisoned(rows, 4096, DType::F32);
      side.recorded([&] {
        side.backend.expect_kv({kv, segments, 3});
        side.backend.linear(in, weight, out);
      });
      return side.values(out);
    };
    expect_like_cpu(hinted, 1e-3, 4096, hopper());
  }
}

TEST_F(Product, DeterministicRowsIgnoreTheRowCount) {
  if (!hopper()) GTEST_SKIP() << "--deterministic needs Hopper";
  for (const DType dtype : product_types()) {
    for (const Size shape : kSmallWeights) {
      Side side(gpu(true));
      const Matrix weight = side.random(shape.rows, shape.cols, dtype, 0.05F);
      const Matrix in = side.random(150, shape.cols, dtype);
      const Matrix all = side.poisoned(150, shape.rows, DType::F32);
      side.backend.linear(in, weight, all);
      for (const Range rows : {Range{77, 78}, Range{3, 17}, Range{100, 131}, Range{5, 69}, Range{9, 137}}) {
        const Matrix some = side.poisoned(rows.size(), shape.rows, DType::F32);
        side.recorded([&] { side.backend.linear(in.slice(rows), weight, some); });
        ASSERT_TRUE(side.values(some) == side.values(all.slice(rows)))
            << shape.rows << "x" << shape.cols << " " << rows.begin;
      }
    }
  }
}

TEST_F(Product, EveryGridGivesTheStreamingProductsBits) {
  if (!hopper()) GTEST_SKIP() << "our products need Hopper";
  const cuda::Queue& queue = cuda_queue_of(gpu(true));
  const cuda::BlockRoom room = find_block_room(queue);
  for (const DType dtype : product_types()) {
    const DType narrow = dtype == DType::F16 ? dtype : DType::BF16;
    // The wide ones give blocks several tiles.
    for (const auto& [shape, rows] :
         {std::pair{Size{1008, 3344}, 300}, {Size{24592, 1024}, 100}, {Size{12288, 1024}, 300}}) {
      Side side(gpu(true));
      const Matrix weight = side.random(shape.rows, shape.cols, dtype, 0.05F);
      const Matrix in = side.random(rows, shape.cols, dtype);
      const int steps = ceil_div(cuda::shape_of(weight).row_bytes, cuda::kProductStepBytes);
      for (const int parts : {1, 2, 4}) {
        for (const auto& [type, gated] : {std::pair{DType::F32, false}, {narrow, false}, {narrow, true}}) {
          if (shape.rows > 1008 && (dtype != DType::FP8 || type == DType::F32)) continue;
          const auto bytes_of = [&, shape = shape, rows = rows, type = type,
                                 gated = gated](const auto& multiply) {
            Side run(gpu(true));
            const Matrix out = run.poisoned(rows + 1, gated ? shape.rows / 2 : shape.rows, type);
            multiply(cuda::Product{in, weight, out, gated, {parts, steps, 1}});
            return read_array(run.backend, out.row<uint64_t>(0), out.rows * out.row_bytes() / 8);
          };
          const auto expected = bytes_of([&](const cuda::Product& product) {
            for (int first = 0; first < in.rows; first += cuda::kStreamedRows) {
              const Range pass{first, std::min(first + cuda::kStreamedRows, in.rows)};
              stream_product(queue, {in.slice(pass), weight, product.out.slice(pass), product.gated,
                                     product.split, weight});
            }
          });
          for (const cuda::TileGrid& grid : cuda::possible_grids({parts, steps, 1})) {
            EXPECT_TRUE(expected == bytes_of([&](const cuda::Product& product) {
                          tiled_product(queue, product, grid, room);
                        }))
                << fmt::format("{} {}x{} to {}, gated {}, {} parts, {} columns, by {}, {} sharers, {} twins",
                               name_of(dtype), shape.rows, shape.cols, name_of(type), gated, parts, grid.cols,
                               static_cast<int>(grid.parts), grid.sharers, grid.twins);
          }
        }
      }
    }
  }
}

using FullSizeProduct = Product;

TEST_F(FullSizeProduct, MatchesTheCpu) {
  if (!hopper()) GTEST_SKIP() << "the streaming product needs Hopper";
  // The CPU multiplies a spread of the weight's rows: whole weights would take it minutes.
  for (const DType dtype : {DType::BF16, DType::FP8}) {
    for (const Size shape : kLargeWeights) {
      Side side(gpu(true));
      Side reference(cpu());
      const Matrix in = side.random(64, shape.cols, dtype);
      const Matrix weight = side.random(shape.rows, shape.cols, dtype, 0.05F);
      std::vector<int32_t> picked(256);
      for (int i = 0; i < 256; ++i) picked[i] = i == 0 ? shape.rows - 1 : i * 7919 % shape.rows;
      const Matrix sample = side.arena.matrix(256, shape.cols, DType::F32);
      side.backend.convert(weight, sample, side.arena.copy_of(picked));
      const Matrix cpu_sample = reference.arena.matrix(256, shape.cols, DType::F32);
      const Matrix cpu_in = reference.arena.matrix(64, shape.cols, DType::F32);
      const Matrix expected = reference.arena.matrix(64, 256, DType::F32);
      write_matrix(cpu(), side.values(sample), cpu_sample);
      write_matrix(cpu(), side.values(in), cpu_in);
      cpu().linear(cpu_in, cpu_sample, expected);

      for (const int rows : {1, 64}) {
        SCOPED_TRACE(fmt::format("{} {}x{}, {} rows", name_of(dtype), shape.rows, shape.cols, rows));
        const Matrix out = side.poisoned(rows, shape.rows, DType::F32);
        side.recorded([&] { side.backend.linear(in.first(rows), weight, out); });
        const Values whole = side.values(out);
        Values actual;
        for (int row = 0; row < rows; ++row) {
          for (const int col : picked) actual.push_back(whole[row * shape.rows + col]);
        }
        expect_close(actual, reference.values(expected.first(rows)),
                     dtype == DType::FP8 ? kFp8SumError : 1e-4, 256);
      }
    }
  }
}

TEST(ProductTiling, ChoosesNoClusterThatCannotRun) {
  for (const Size shape : kSmallWeights) {
    for (const int multiprocessors : {2, 6, 16}) {
      const cuda::WeightShape weight{shape.rows, 2 * shape.cols};
      const cuda::KSplit split = cuda::choose_k_split(weight, cuda::kFixedOrderRows, multiprocessors);
      EXPECT_LE(cuda::choose_grid(256, weight, split, {multiprocessors, 0}).cluster(split.parts), 2);
    }
  }
}

TEST(ProductTiling, CoversTheWeightWithinItsBudget) {
  for (const auto& weights : {kSmallWeights, kLargeWeights}) {
    for (const Size shape : weights) {
      for (const int rows : {8, 16, 32, 64, cuda::kStreamedRows}) {
        const int budget = 218 << 10;
        const cuda::WeightShape weight{shape.rows, 2 * shape.cols};
        const cuda::KSplit split = cuda::choose_k_split(weight, cuda::kFixedOrderRows, 132);
        const auto tiling = cuda::choose_tiling({weight, split, rows, budget}, 132);
        EXPECT_GE(tiling.tiles * tiling.tile_rows, shape.rows);
        EXPECT_LE(tiling.blocks, 132);
        EXPECT_LE(tiling.shared_bytes(), budget);
        EXPECT_TRUE(tiling.split == 1 || tiling.blocks == tiling.tiles * tiling.split);
        EXPECT_GT(split.steps_of(tiling.split - 1).size(), 0);
      }
    }
  }
}

}  // namespace
}  // namespace gorgon
