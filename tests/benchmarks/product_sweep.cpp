// Times every way to run a product, in microseconds, beside cuBLASLt. A star marks the engine's choice.
// Grids read: columns; t if a block sums the parts of K in turn, or k if each has a block; and the numbers
// of blocks that share weights and that share inputs.

#include <fmt/core.h>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/products/products.h"
#include "tests/benchmarks/time_products.h"

namespace gorgon::cuda {
namespace {

class Sweep {
 public:
  Sweep(Backend& backend, const Layer& layer) : backend_(&backend), layer_(layer), arena_(backend) {
    while (needs_more_copies(weights_.size(), arena_.total_bytes())) {
      weights_.push_back(arena_.matrix(layer.rows, layer.cols, layer.dtype));
      fill_random(backend, weights_.back(), 0.02F, weights_.size());
    }
    in_ = arena_.matrix(kMostRows, layer.cols, layer.dtype);
    fill_random(backend, in_, 1, 1);
    wide_ = arena_.matrix(kMostRows, layer.rows, DType::BF16);
    out_ = arena_.matrix(kMostRows, layer.gated ? layer.rows / 2 : layer.rows, DType::BF16);
  }

  void run(int rows) {
    const Queue& queue = cuda_queue_of(*backend_);
    const WeightShape shape = shape_of(weights_.front());
    const KSplit split = choose_k_split(shape, kFixedOrderRows, queue.multiprocessors);
    const Matrix in = in_.first(rows);
    const auto product = [&](const Matrix& weight, KSplit order) {
      return Product{in, weight, out_, layer_.gated, order};
    };
    fmt::print("{:9} {:4} rows, split {}:", layer_.name, rows, split.parts);
    if (rows <= kStreamedRows) {
      for (const int parts : {1, 2, 4}) {
        if (parts > split.steps) continue;
        const KSplit order = parts == split.parts ? split : KSplit{parts, split.steps, 1};
        time(fmt::format("split{}", parts),
             [&](const Matrix& weight) { stream_product(queue, product(weight, order)); });
      }
      return fmt::print("\n");
    }
    if (rows > 256)
      time("cuBLASLt", [&](const Matrix& weight) {
        layer_.gated ? backend_->gated_linear(in, weight, wide_.first(rows), out_.first(rows))
                     : backend_->linear(in, weight, out_.first(rows));
      });
    const BlockRoom room = find_block_room(queue);
    const TileGrid chosen = choose_grid(rows, shape, split, room);
    for (const TileGrid& grid : possible_grids(split)) {
      const char* parts = grid.parts == PartsBy::Turns ? "t" : grid.parts == PartsBy::Blocks ? "k" : "";
      time(fmt::format("{}{}{}x{}x{}", grid == chosen ? "*" : "", grid.cols, parts, grid.sharers, grid.twins),
           [&](const Matrix& weight) { tiled_product(queue, product(weight, split), grid, room); });
    }
    fmt::print("\n");
  }

  static constexpr int kMostRows = 2048;

 private:
  void time(const std::string& name, const std::function<void(const Matrix&)>& multiply) {
    time_products(*backend_, name, weights_, multiply);
  }

  Backend* backend_;
  Layer layer_;
  Arena arena_;
  std::vector<Matrix> weights_;
  Matrix in_;
  Matrix wide_;
  Matrix out_;
};

}  // namespace
}  // namespace gorgon::cuda

int main() {
  using gorgon::DType;
  using gorgon::cuda::Layer;
  const auto backend = gorgon::make_cuda_backend(0, false);
  fmt::print("{} blocks run at once in clusters of four\n",
             gorgon::cuda::find_block_room(gorgon::cuda_queue_of(*backend)).in_fours);
  for (const Layer& layer : {Layer{"8B qkv", 6144, 4096, false},
                             {"8B out", 4096, 4096, false},
                             {"8B gate", 28672, 4096, true},
                             {"8B down", 4096, 14336, false},
                             {"70/8 qkv", 1280, 8192, false},
                             {"70/8 out", 8192, 1024, false},
                             {"70/8 gate", 7168, 8192, true},
                             {"70/8 down", 8192, 3584, false},
                             {"bf16 gate", 28672, 4096, true, DType::BF16},
                             {"bf16 down", 4096, 14336, false, DType::BF16},
                             {"135M gate", 3072, 576, true, DType::BF16},
                             {"135M down", 576, 1536, false, DType::BF16}}) {
    gorgon::cuda::Sweep sweep(*backend, layer);
    for (const int rows : {1, 64, 128, 256, 512, gorgon::cuda::Sweep::kMostRows}) sweep.run(rows);
  }
}
