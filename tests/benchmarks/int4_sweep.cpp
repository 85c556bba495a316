// Times every tiling of the W4A8 product, in microseconds, beside the plain W4A16 one. A tiling reads: weight
// rows, / the parts of K, t if they are summed in turn, and p for a pair of blocks. A star marks the engine's
// choice.

#include <fmt/core.h>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/products/products.h"
#include "kernels/shared/ops.h"
#include "tests/benchmarks/time_products.h"

namespace gorgon::cuda {
namespace {

constexpr int kMostRows = 2048;

void sweep(Backend& backend, const Layer& layer) {
  Arena arena(backend);
  std::vector<Int4Matrix> weights;
  while (needs_more_copies(weights.size(), arena.total_bytes()))
    backend.run(
        {FillRandomInt4{weights.emplace_back(arena.int4_matrix(layer.rows, layer.cols / kInt4Group))}});
  const Matrix wide = arena.matrix(kMostRows, layer.cols, DType::BF16);
  const Matrix in = arena.matrix(kMostRows, layer.cols, DType::FP8);
  const Matrix out = arena.matrix(kMostRows, layer.rows, DType::BF16);
  for (const Matrix& matrix : {wide, in}) fill_random(backend, matrix, 1, 1);

  const Queue& queue = cuda_queue_of(backend);
  const WeightShape shape = shape_of(weights.front());
  const KSplit usual = choose_int4_split(shape, queue.multiprocessors);
  for (const int rows : {1, 32, 64, 128, 256, 512, kMostRows}) {
    fmt::print("{:9} {:4} rows:", layer.name, rows);
    time_products(backend, "plain", weights, [&](const Int4Matrix& weight) {
      int4_plain_product(queue, wide.first(rows), weight, out);
    });
    const Int4Tiling chosen = choose_int4_tiling(rows, shape, usual, queue.multiprocessors);
    for (int parts = 1; parts <= std::min(kMaxProductSplit, usual.steps); parts *= 2) {
      const KSplit split{parts, usual.steps, 1};
      for (const Int4Tiling& tiling : possible_int4_tilings(rows, shape, split, queue.multiprocessors)) {
        const bool is_chosen = parts == usual.parts && tiling == chosen;
        const bool is_likely = rows <= kTileInputs ? tiling.tile_rows > 32
                                                   : tiling.tile_rows >= 128 && tiling.tile_rows % 64 == 0;
        if (!is_chosen && !is_likely) continue;
        time_products(backend,
                      fmt::format("{}{}/{}{}{}", is_chosen ? "*" : "", tiling.tile_rows, parts,
                                  tiling.split < parts ? "t" : "", tiling.is_paired() ? "p" : ""),
                      weights, [&](const Int4Matrix& weight) {
                        int4_fp8_product(queue, {in.first(rows), weight, out, layer.gated, split}, tiling);
                      });
      }
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace gorgon::cuda

int main() {
  using gorgon::cuda::Layer;
  const auto backend = gorgon::make_cuda_backend(0, false);
  for (const Layer& layer : {Layer{"70B qkv", 10240, 8192, false},
                             {"70B out", 8192, 8192, false},
                             {"70B gate", 57344, 8192, true},
                             {"70B down", 8192, 28672, false},
                             {"8B gate", 28672, 4096, true},
                             {"8B down", 4096, 14336, false}})
    gorgon::cuda::sweep(*backend, layer);
}
